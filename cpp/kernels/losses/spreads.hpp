// The ways in which an output can stand for a Gaussian's variance. Each has
//   exact(residual, x)     with no minimum. It never forms a variance that could leave the range.
//   variance(x, minimum)   and its slope, with the minimum added
//   bend(x, standardised)  the variance's second derivative, over the variance
//   invalid(x, minimum)    where that variance is not positive
//   extreme(x, minimum)    where float's unguarded arithmetic would not do, given whether there is
//   one kClamps                whether it usually has a minimum
#pragma once

#include "kernels/math/log.hpp"

namespace fusedloss {

template <class T>
struct Standardised {
  Vec<T> log_variance;
  Vec<T> slope;      // of the log variance
  Vec<T> z_squared;  // residual^2 / variance
  Vec<T> pull;       // residual / variance
  Vec<T> precision;  // 1 / variance
};

template <class T>
FL_INLINE Standardised<T> select(Mask<T> m, const Standardised<T>& a, const Standardised<T>& b) {
  return {select(m, a.log_variance, b.log_variance), select(m, a.slope, b.slope),
          select(m, a.z_squared, b.z_squared), select(m, a.pull, b.pull),
          select(m, a.precision, b.precision)};
}

// x / divisor. In float the divisor is not extreme, so all quotients can share its reciprocal.
template <class T>
FL_INLINE Vec<T> over(Like<T> x, Vec<T> divisor) {
  return kIsFloat<T> ? x * (1 / divisor) : x / divisor;
}

template <class T>
FL_INLINE Standardised<T> from_variance(Vec<T> residual, Dual<T> v) {
  const Vec<T> pull = over(residual, v.value);
  return {ModerateLog<T>(v.value).value(), over(v.slope, v.value), residual * pull, pull,
          1 / v.value};
}

template <class T>
FL_INLINE Standardised<T> from_std(Vec<T> residual, Dual<T> s) {
  const Vec<T> z = over(residual, s.value);
  return {2 * ModerateLog<T>(abs(s.value)).value(), over(2 * s.slope, s.value), z * z,
          over(z, s.value), over(1 / s.value, s.value)};
}

// variance = exp(x)^kPower: the log variance or the log standard deviation.
template <int kPower>
struct LogSpread {
  static constexpr bool kClamps = false;
  // Far below a minimum, the variance's slope underflows before it meets z^2.
  template <class T>
  static FL_INLINE Mask<T> extreme(Vec<T> x, bool has_minimum) {
    const Mask<T> beyond = abs(x) > kModerateExponent / kPower;
    return has_minimum ? beyond | (x < -35) : beyond;
  }
  template <class T>
  static FL_INLINE Standardised<T> exact(Vec<T> residual, Vec<T> x) {
    if constexpr (kIsFloat<T>) {
      const Vec<T> precision = ModerateExp<T>(-kPower * x).value(), pull = precision * residual;
      return {kPower * x, kPower, residual * pull, pull, precision};
    }
    const ScaledExp<T> inverse_std(-0.5 * kPower * x);
    const Vec<T> z = inverse_std.times(residual);
    return {kPower * x, kPower, z * z, inverse_std.times(z),
            inverse_std.times(inverse_std.value())};
  }
  template <class T>
  static FL_INLINE Dual<T> variance(Vec<T> x, Vec<T> minimum) {
    const Vec<T> v = ModerateExp<T>(kPower * x).value();
    return {v + minimum, kPower * v};
  }
  template <class T>
  static FL_INLINE Vec<T> bend(Vec<T>, const Standardised<T>& s) {
    return kPower * s.slope;
  }
  template <class T>
  static FL_INLINE Mask<T> invalid(Vec<T> x, Vec<T> minimum) {
    return x == select(minimum == 0, -kInf, kNaN);
  }
};

// variance = x^kPower: the variance or the standard deviation.
template <int kPower>
struct PlainSpread {
  static constexpr bool kClamps = false;
  template <class T>
  static FL_INLINE Mask<T> extreme(Vec<T> x, bool has_minimum) {
    constexpr double kMost = kPower == 1 ? 1e30 : 1e15;
    const Vec<T> size = kPower == 1 ? x : abs(x);
    return has_minimum ? size > kMost : (size > kMost) | (size < 1 / kMost);
  }
  template <class T>
  static FL_INLINE Standardised<T> exact(Vec<T> residual, Vec<T> x, Like<T> slope = 1) {
    return kPower == 1 ? from_variance(residual, {x, slope}) : from_std(residual, {x, slope});
  }
  template <class T>
  static FL_INLINE Dual<T> variance(Vec<T> x, Vec<T> minimum) {
    return kPower == 1 ? Dual<T>{x + minimum, 1} : Dual<T>{fma(x, x, minimum), 2 * x};
  }
  template <class T>
  static FL_INLINE Vec<T> bend(Vec<T>, const Standardised<T>& s) {
    return kPower == 1 ? 0 : 2 * s.precision;
  }
  template <class T>
  static FL_INLINE Mask<T> invalid(Vec<T> x, Vec<T> minimum) {
    return kPower == 1 ? x <= -minimum : x == select(minimum == 0, 0, kNaN);
  }
};

// variance = softplus(x)^kPower.
template <int kPower>
struct SoftplusSpread : LogSpread<kPower> {
  template <class T>
  static FL_INLINE Mask<T> extreme(Vec<T> x, bool) {
    return (x < -35) | (x > (kPower == 1 ? 1e30 : 1e15));
  }
  template <class T>
  static FL_INLINE Standardised<T> exact(Vec<T> residual, Vec<T> x) {
    const Dual<T> s = softplus(x);
    const Standardised<T> usual = PlainSpread<kPower>::exact(residual, s.value, s.slope);
    if constexpr (kIsFloat<T>) return usual;
    // Below -40, softplus is exp to the last bit of a double.
    const Mask<T> tail = x < -40;
    return any(tail) ? select(tail, LogSpread<kPower>::exact(residual, x), usual) : usual;
  }
  template <class T>
  static FL_INLINE Dual<T> variance(Vec<T> x, Vec<T> minimum) {
    const Dual<T> s = softplus(x), v = PlainSpread<kPower>::variance(s.value, minimum);
    return {v.value, v.slope * s.slope};
  }
  template <class T>
  static FL_INLINE Vec<T> bend(Vec<T> x, const Standardised<T>& standardised) {
    const Dual<T> s = softplus(max(x, -40));
    return standardised.slope * (softplus(-x).slope + (kPower - 1) * s.slope / s.value);
  }
};

// torch's rule: the variance is raised to the minimum, and its gradient passes straight through.
struct ClampedSpread : PlainSpread<1> {
  static constexpr bool kClamps = true;
  template <class T>
  static FL_INLINE Dual<T> variance(Vec<T> x, Vec<T> minimum) {
    return {max(x, minimum), 1};
  }
  template <class T>
  static FL_INLINE Mask<T> invalid(Vec<T> x, Vec<T> minimum) {
    return (x < 0) | (max(x, minimum) == 0);
  }
};

}  // namespace fusedloss
