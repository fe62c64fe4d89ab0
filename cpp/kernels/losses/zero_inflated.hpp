// Counts that are 0 with the probability p = expit(x), and otherwise follow another distribution,
// whose loss is c. So nll = c + softplus(x) for a positive count, and for a zero it is
//   -log(p + (1 - p) exp(-c)) = -log1p((1 - p) expm1(-c)).
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/log.hpp"

namespace fusedloss {

// The two ways to a zero.
template <class T>
struct Zero {
  Vec<T> chance, otherwise;  // of a zero, and of any other count
  Vec<T> counted, extra;     // the shares of the zeros that come from the counts, and from p

  FL_INLINE Zero(Vec<T> p, Vec<T> not_p, Vec<T> count_loss) {
    const PlainExp<T> own(-count_loss);
    chance = fma(not_p, own.value(), p);
    otherwise = -not_p * own.minus_one();
    const Vec<T> inverse = 1 / chance;
    counted = not_p * own.value() * inverse;
    extra = p * inverse;
  }
};

template <class T, class Counts>
struct ZeroInflated : ElementwiseLoss {
  using V = Vec<T>;
  using Options = typename Counts::Options;
  static constexpr int C = Counts::kOutputs.size(), P = C + 1;
  static constexpr auto kOutputs = [] {
    std::array<const char*, P> names;
    for (int p = 0; p < P; ++p) names[p] = p < C ? Counts::kOutputs[p] : "zero_logit";
    return names;
  }();
  static constexpr Support kSupport = Counts::kSupport;
  static constexpr double kCost = Counts::kCost + 0.9;
  Counts counts;

  FL_INLINE explicit ZeroInflated(auto... options) : counts(options...) {}

  // function(the outputs of the counts...).
  static FL_INLINE auto of_counts(const auto& function, const V (&outputs)[P]) {
    return [&]<int... p>(std::integer_sequence<int, p...>)
               FL_ALWAYS { return function(outputs[p]...); }(std::make_integer_sequence<int, C>());
  }

  FL_INLINE Mask<T> needs_double(V y, auto... given) const {
    const V outputs[] = {given...};
    const auto own = [&](auto... x) FL_ALWAYS {
      if constexpr (requires { counts.needs_double(y, x...); }) {
        return counts.needs_double(y, x...);
      } else {
        return Mask<T>{};
      }
    };
    return of_counts(own, outputs) | (outputs[C] < -60);
  }

  FL_INLINE Terms<T, P> operator()(V y, auto... given) const {
    const V outputs[] = {given...};
    const auto counts_at = [&](V count) FL_ALWAYS {
      return of_counts([&](auto... x) FL_ALWAYS { return counts(count, x...); }, outputs);
    };
    const Terms<T, C> own = counts_at(y);
    const Mask<T> is_zero = y == 0;
    // Where both ways to a zero would underflow, they are made likelier by one factor.
    V shift = 0;
    if constexpr (!kIsFloat<T>)
      shift = keep(is_zero, clamp(min(-outputs[C], own.value) - 600, 0, 1e300));
    const V x = outputs[C] + shift, e = exp_nonpositive(-abs(x)), likelier = 1 / (1 + e);
    const V p = select(x > 0, 1, e) * likelier, not_p = select(x > 0, e, 1) * likelier;
    const Zero<T> zero(p, not_p, own.value - shift);
    const V log_chance =
        Log<T>(select(is_zero, zero.chance, 1 + e), select(is_zero, -zero.otherwise, e)).value();
    const V counted = select(is_zero, zero.counted, 1), doubt = keep(is_zero, counted * zero.extra);

    Terms<T, P> terms;
    terms.value = select(is_zero, shift - log_chance, own.value + (max(x, 0) + log_chance));
    terms.grad[C] = select(is_zero, -zero.extra * zero.otherwise, p);
    terms.hessian[P * (P + 1) / 2 - 1] = p * not_p - doubt;
    for_each_constant<C>([&](auto i) FL_ALWAYS {
      const V pull = times_or_zero(doubt, own.grad[i]);
      terms.grad[i] = times_or_zero(counted, own.grad[i]);
      terms.curvature[i] = terms.grad[i] * terms.grad[i];
      terms.hessian[C * P / 2 + i] = -pull;
      for_each_constant<i + 1>([&](auto j) FL_ALWAYS {
        constexpr int kAt = i * (i + 1) / 2 + j;
        terms.hessian[kAt] =
            times_or_zero(counted, own.hessian[kAt]) - times_or_zero(pull, own.grad[j]);
      });
    });

    // The information is that of the counts, less what is lost by not knowing a zero's origin.
    const Terms<T, C> at_zero = counts_at(0);
    const Zero<T> any_zero(max(p, std::numeric_limits<Scalar<T>>::min()), not_p, at_zero.value);
    const V lost = any_zero.counted * p;
    terms.curvature[0] =
        max(not_p * own.curvature[0] - times_or_zero(lost, at_zero.grad[0] * at_zero.grad[0]), 0);
    terms.curvature[C] = p * any_zero.extra * any_zero.otherwise;
    return terms;
  }
};

}  // namespace fusedloss
