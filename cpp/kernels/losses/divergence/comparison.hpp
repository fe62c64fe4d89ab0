// What a part of a row contributes to KL(a | b), and how two parts are merged.
#pragma once

#include "kernels/losses/divergence.hpp"
#include "kernels/losses/shares.hpp"

namespace fusedloss {

// The part is measured as if it were a whole row.
template <class V>
struct Comparison {
  Shares<V> a, b;
  V centre, shift;         // see log_ratio()
  V a_inverse, b_inverse;  // of the sums of the shares
  V sum, excess;           // of the classes' terms
  V lead;                  // the mean of c less the leader's c, which is small in a confident row
};

// Completes `found` for a group of rows whose shares have been added up.
template <class T>
FL_INLINE void normalise(const Comparison<T*>& found, Index row, double inverse_temperature) {
  const Normaliser<RowGroup<T>> a(found.a, row), b(found.b, row);
  const Difference maxima(b.max, a.max);
  maxima.high.store(found.centre + row);
  fma(maxima.low, inverse_temperature, b.log - a.log).store(found.shift + row);
  a.inverse.store(found.a_inverse + row);
  b.inverse.store(found.b_inverse + row);
}

// Leaves the whole in `first` and `second` as their sum. The centre and the shift are rounded to
// T, which they will be stored as, so that the excess takes up that rounding too.
template <class T>
FL_INLINE void make_additive(Comparison<Vec<double>>& first, Comparison<Vec<double>>& second,
                             double inverse_temperature) {
  using V = Vec<double>;
  const auto as_stored = [](V x) FL_ALWAYS {
    return V::from_lanes([&](int lane) FL_ALWAYS -> double { return static_cast<T>(x[lane]); });
  };
  const Mask<double> a_is_empty[2] = {first.a.sum == 0, second.a.sum == 0};
  const Mask<double> b_is_empty[2] = {first.b.sum == 0, second.b.sum == 0};
  const auto rises = make_additive(first.a, second.a, inverse_temperature);
  make_additive(first.b, second.b, inverse_temperature);
  const V a_rest = rest_of(first.a.sum + second.a.sum, first.a.low_sum + second.a.low_sum);
  const V b_rest = rest_of(first.b.sum + second.b.sum, first.b.low_sum + second.b.low_sum);
  const V a_inverse = 1 / (1 + a_rest), b_inverse = 1 / (1 + b_rest);
  const Difference maxima(first.b.max, first.a.max);
  const V centre = as_stored(maxima.high);
  const V shift = as_stored(
      fma((maxima.high - centre) + maxima.low, inverse_temperature, log1p(b_rest) - log1p(a_rest)));

  V masses[2], means[2];  // of a, and of c under it
  Comparison<V>* const parts[2] = {&first, &second};
  for_each_constant<2>([&](auto i) FL_ALWAYS {
    Comparison<V>& part = *parts[i];
    const V own = divergence(part.sum, part.excess);
    V c = fma(part.centre - centre, inverse_temperature, (part.shift - shift) + log1p(part.excess));
    c = select(a_is_empty[i], kInf, select(b_is_empty[i], -kInf, c));
    masses[i] = part.a.sum * a_inverse;
    means[i] = c - own;
    const ClassTerms terms(masses[i], part.b.sum * b_inverse, c);
    part.sum = terms.value + select(own == kInf, kInf, masses[i] * own);
    part.excess = terms.excess;
  });
  first.lead = select(rises[0].none, first.lead + times_or_zero(masses[1], means[1] - means[0]),
                      second.lead + times_or_zero(masses[0], means[0] - means[1]));
  first.centre = centre;
  first.shift = shift;
  first.a_inverse = a_inverse;
  first.b_inverse = b_inverse;
  second.lead = second.centre = second.shift = second.a_inverse = second.b_inverse = 0;
}

}  // namespace fusedloss
