// The standard normal distribution's tails. They all come from its hazard h(x), the density over
// the upper tail, which for x >= 0 is x + h(0) / (1 + x K(x)) with a K that stays between 0.45 and
// 0.8.
#pragma once

#include "kernels/math/log.hpp"

namespace fusedloss {

constexpr double kHazardAtZero = 0.7978845608028654;  // sqrt(2 / pi)
constexpr double kRoot2 = 1.4142135623730951;
constexpr double kInverseRootPi = 0.5641895835477563;

// K(x) = top / bottom, left undivided so that each use needs only one division.
template <class T>
struct MillsRatio {
  Vec<T> top, bottom;

  FL_INLINE explicit MillsRatio(Vec<T> x) {
    x = min(x, kIsFloat<T> ? 1e7 : 1e17);  // K has reached its limit
    top = polynomial<MillsFit<Scalar<T>>::top>(x);
    bottom = polynomial<MillsFit<Scalar<T>>::bottom>(x);
  }
};

// h(x) - x for x >= 0, which falls like 1 / x.
template <class T>
FL_INLINE Vec<T> hazard_excess(Vec<T> x) {
  const MillsRatio<T> k(x);
  return kHazardAtZero * k.bottom / fma(x, k.top, k.bottom);
}

// P(|Z| < x) and P(|Z| > x) for x >= 0, each with a small relative error.
template <class T>
class NormalTails {
 public:
  FL_INLINE explicit NormalTails(Vec<T> x) : NormalTails(x, -0.5 * x * x) {}
  // For a caller who knows -x^2 / 2 better than x.
  FL_INLINE NormalTails(Vec<T> x, Vec<T> exponent) : bell_(exponent) {
    x = min(x, 1e3);
    const MillsRatio<T> k(x);
    const Vec<T> sum = fma(x, k.top, k.bottom), inverse = 1 / fma(x, sum, kHazardAtZero * k.bottom);
    scaled_ = kHazardAtZero * sum * inverse;
    one_less_scaled_ = x * fma(-kHazardAtZero, k.top, sum) * inverse;
  }

  FL_INLINE Vec<T> bell() const { return bell_.value(); }  // exp(-x^2 / 2)
  FL_INLINE Vec<T> inside() const { return fma(bell(), one_less_scaled_, -bell_.minus_one()); }
  FL_INLINE Vec<T> outside() const { return bell() * scaled_; }
  FL_INLINE Vec<T> outside_over_bell() const { return scaled_; }

 private:
  PlainExp<T> bell_;
  Vec<T> scaled_, one_less_scaled_;
};

// factor exp(-share x^2), for a share of 1 or 1/2. The square is taken in two parts, the first of
// which is exact, since its rounding would cost x^2 ulps.
template <class T>
FL_INLINE Vec<T> times_bell(Vec<T> factor, Vec<T> x, double share) {
  x = min(abs(x), kIsFloat<T> ? 15 : 39);
  const Vec<T> high = rint(256 * x) * (1.0 / 256);
  const Vec<T> low = -share * (x - high) * (x + high), whole = -share * high * high;
  return ScaledExp<T>(whole + low, whole, 0, low).times(factor);
}

template <class T>
FL_INLINE Vec<T> erf(Vec<T> x) {
  const Vec<T> size = NormalTails<T>(kRoot2 * abs(x), -x * x).inside();
  return select(x < 0, -size, size);
}

template <class T>
FL_INLINE Vec<T> erfc(Vec<T> x) {
  const Vec<T> tail = times_bell(NormalTails<T>(kRoot2 * abs(x)).outside_over_bell(), x, 1);
  return select(x < 0, 2 - tail, tail);
}

// P(Z > |x|).
template <class T>
FL_INLINE Vec<T> normal_tail(Vec<T> x) {
  return times_bell(0.5 * NormalTails<T>(abs(x)).outside_over_bell(), x, 0.5);
}

template <class T>
FL_INLINE Vec<T> ndtr(Vec<T> x) {
  const Vec<T> tail = normal_tail(x);
  return select(x > 0, 1 - tail, tail);
}

template <class T>
FL_INLINE Vec<T> log_ndtr(Vec<T> x) {
  const Vec<T> hazard = abs(x) + hazard_excess(abs(x));
  const Vec<T> tail = times_bell(0.5 * kHazardAtZero / hazard, x, 0.5);
  const Mask<T> above = x > 0;
  const Vec<T> found =
      Log<T>(select(above, 1 - tail, hazard), select(above, -tail, hazard - 1)).value();
  return select(above, found, -(fma(0.5 * x, x, kHalfLog2Pi) + found));
}

// h(x) for any x.
template <class T>
FL_INLINE Dual<T> normal_hazard(Vec<T> x) {
  const Vec<T> excess = hazard_excess(abs(x)), mirrored = abs(x) + excess;
  const Vec<T> density = times_bell(Vec<T>(0.5 * kHazardAtZero), x, 0.5);
  const Vec<T> below = density / (1 - density / mirrored);
  return {select(x < 0, below, mirrored),
          select(x < 0, times_or_zero(below, below - x), select(x > 1e9, 1, mirrored * excess))};
}

}  // namespace fusedloss
