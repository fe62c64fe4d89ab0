// The exponential and its relatives. docs/accuracy.md has the range and error bound of each.
#pragma once

#include "kernels/math/rational.hpp"

namespace fusedloss {

// x = power log 2 + f with |f| <= log(2) / 2, and exp(f) = 1 + f + f^2 curve.
template <class T>
struct ExpReduction {
  Vec<T> power, f, curve;

  FL_INLINE ExpReduction(Vec<T> power, Vec<T> f) : power(power), f(f), curve(rational<ExpFit>(f)) {}
  FL_INLINE explicit ExpReduction(Vec<T> x)
      : ExpReduction(power_of(x), less_power(x, power_of(x))) {}

  static FL_INLINE Vec<T> power_of(Vec<T> x) {
    return fma(x, 1 / kLog2, isa::kRounder<Scalar<T>>) - isa::kRounder<Scalar<T>>;
  }
  static FL_INLINE Vec<T> less_power(Vec<T> x, Vec<T> power) {
    return fma(power, -kLog2Low<T>, fma(power, -kLog2High<T>, x));
  }
  FL_INLINE Vec<T> mantissa() const { return fma(fma(curve, f, 1), f, 1); }
};

// Its exponential is exactly 0.
template <class T>
constexpr double kLeastExponent = isa::kVanishingPower<Scalar<T>> * kLog2;

// For x <= 0 only. Subnormal results may be 0, and exp(-inf) is exactly 0.
// As a float, log 2 happens to be right to 28 bits, so kQuick reduces x in one fused step. That
// adds an error of |x| / 40 ulp, far less than rounding x has cost if x is a difference.
template <bool kQuick = false, class T>
FL_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  using R = ExpReduction<T>;
  x = max(x, kLeastExponent<T>);
  const Vec<T> power = R::power_of(x);
  const R r(power, kQuick && kIsFloat<T> && isa::kHasFma ? fma(power, -kLog2, x)
                                                         : R::less_power(x, power));
  return scale_once(r.mantissa(), power);
}

// exp(x) with its power of two kept apart, so that a product with it is right even where
// exp(x) alone would overflow or vanish. For kIsWide, see PlainExp.
template <class T, bool kIsWide = true>
class ScaledExp {
 public:
  // The widest argument that two exact scalings can reach.
  static constexpr double kLimit =
      (kIsWide ? 2 * isa::kBias<Scalar<T>> - 4 : isa::kBias<Scalar<T>> + 1.25) * kLog2;

  FL_INLINE explicit ScaledExp(Vec<T> x)
      : r_(clamp(x, kIsWide ? -kLimit : kLeastExponent<T>, kLimit)) {}
  // For x = whole + twos log 2 + fraction. The parts are reduced apart, so that rounding their
  // sum costs nothing. Only a sum past the limit needs the second clamp.
  FL_INLINE ScaledExp(Vec<T> x, Vec<T> whole, Vec<T> twos, Vec<T> fraction) : r_(0, 0) {
    const Vec<T> power = r_.power_of(clamp(x, -kLimit, kLimit));
    r_ = {power, clamp(r_.less_power(whole, power - twos) + fraction, -0.35, 0.35)};
  }
  FL_INLINE Vec<T> value() const { return scaled(r_.mantissa()); }
  FL_INLINE Vec<T> times(Vec<T> factor) const { return scaled(factor * r_.mantissa()); }

  FL_INLINE Vec<T> minus_one() const {
    // Past 2^60 the one is lost in rounding, and 2^power alone may overflow.
    const Vec<T> two_to_power = scaled(1);
    return select(r_.power > 60, value(), fma(two_to_power, r_.f + tail(), two_to_power - 1));
  }

  // exp(x) - 1 - x, given x again.
  FL_INLINE Vec<T> remainder(Vec<T> x) const {
    return select(r_.power == 0, tail(), minus_one() - min(x, kLimit));
  }

 private:
  FL_INLINE Vec<T> tail() const { return r_.f * r_.f * r_.curve; }
  FL_INLINE Vec<T> scaled(Vec<T> x) const {
    return kIsWide ? scale_twice(x, r_.power) : scale_once(x, r_.power);
  }
  ExpReduction<T> r_;
};

// With one scaling, which is quicker without AVX-512. It may give 0 for a subnormal result, and inf
// within a factor 2 of overflow.
template <class T>
using PlainExp = ScaledExp<T, false>;

template <class T>
FL_INLINE Vec<T> exp(Vec<T> x) {
  return ScaledExp<T>(x).value();
}

template <class T>
FL_INLINE Vec<T> expm1(Vec<T> x) {
  return ScaledExp<T>(x).minus_one();
}

// A function's value and derivative.
template <class T>
struct Dual {
  Vec<T> value, slope;
};

// With e = exp(-2 |x|): tanh |x| = (1 - e) / (1 + e), and the slope 4 e / (1 + e)^2 keeps its
// digits where 1 - tanh^2 would not.
template <class T>
FL_INLINE Dual<T> tanh(Vec<T> x) {
  const ScaledExp<T> e(-2 * abs(x));
  const Vec<T> inverse = 1 / (1 + e.value()), minus = e.minus_one() * inverse;
  return {select(x < 0, minus, -minus), 4 * e.value() * inverse * inverse};
}

}  // namespace fusedloss
