// The exponential and its relatives. docs/accuracy.md has the range and error bound of each.
#pragma once

#include "kernels/math/rational.hpp"

namespace fusedloss {

// The whole number n nearest to x / log 2, and ways to multiply by 2^n.
template <class T>
struct PowerOfTwo {
  static constexpr double kRounder = isa::kBiasedRounder<Scalar<T>>;
  Vec<T> biased, n;

  FL_INLINE explicit PowerOfTwo(Vec<T> x)
      : biased(fma(x, 1 / kLog2, kRounder)), n(biased - kRounder) {}

  // For n from kVanishingPower to kBias. One more gives inf.
  FL_INLINE Vec<T> times(Vec<T> x) const {
    return isa::kHasExponents ? scale(x, n) : x * two_to(biased);
  }
  // x m 2^n for an m near 1, and |n| < 2 kBias - 2.
  FL_INLINE Vec<T> times(Vec<T> x, Vec<T> m) const {
    if (isa::kHasExponents) return scale(x * m, n);
    return x * (m * first_factor(biased)) * second_factor(biased);
  }
};

// x - n log 2.
template <class T>
FL_INLINE Vec<T> less_power(Vec<T> x, Vec<T> n) {
  return fma(n, -kLog2Low<T>, fma(n, -kLog2High<T>, x));
}

// x = n log 2 + f with |f| <= log(2) / 2, and exp(f) = 1 + f + f^2 curve.
template <class T>
struct ExpReduction {
  PowerOfTwo<T> power;
  Vec<T> f, curve;

  FL_INLINE ExpReduction(PowerOfTwo<T> power, Vec<T> f)
      : power(power), f(f), curve(rational<ExpFit>(f)) {}
  FL_INLINE explicit ExpReduction(Vec<T> x)
      : ExpReduction(PowerOfTwo<T>(x), less_power(x, PowerOfTwo<T>(x).n)) {}

  FL_INLINE Vec<T> mantissa() const { return fma(fma(curve, f, 1), f, 1); }
  FL_INLINE Vec<T> value() const { return power.times(mantissa()); }
};

// Its exponential is exactly 0.
template <class T>
constexpr double kLeastExponent = isa::kVanishingPower<Scalar<T>> * kLog2;

// For x <= 0 only. Subnormal results may be 0, and exp(-inf) is exactly 0.
// As a float, log 2 happens to be right to 28 bits, so kQuick reduces x in one fused step. That
// adds an error of |x| / 40 ulp, far less than rounding x has cost if x is a difference.
template <bool kQuick = false, class T>
FL_INLINE Vec<T> exp_nonpositive(Vec<T> x) {
  x = max(x, kLeastExponent<T>);
  const PowerOfTwo<T> power(x);
  constexpr bool kOneStep = kQuick && kIsFloat<T> && isa::kHasFma;
  return ExpReduction<T>(power, kOneStep ? fma(power.n, -kLog2, x) : less_power(x, power.n))
      .value();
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
  FL_INLINE ScaledExp(Vec<T> x, Vec<T> whole, Vec<T> twos, Vec<T> fraction)
      : ScaledExp(PowerOfTwo<T>(clamp(x, -kLimit, kLimit)), whole, twos, fraction) {}
  FL_INLINE Vec<T> value() const { return scaled(1, r_.mantissa()); }
  FL_INLINE Vec<T> times(Vec<T> factor) const { return scaled(factor, r_.mantissa()); }

  FL_INLINE Vec<T> minus_one() const {
    // Past 2^60 the one is lost in rounding, and 2^power alone may overflow.
    const Vec<T> two_to_power = scaled(1, 1);
    return select(r_.power.n > 60, value(), fma(two_to_power, r_.f + tail(), two_to_power - 1));
  }

  // exp(x) - 1 - x, given x again.
  FL_INLINE Vec<T> remainder(Vec<T> x) const {
    return select(r_.power.n == 0, tail(), minus_one() - min(x, kLimit));
  }

 private:
  FL_INLINE ScaledExp(const PowerOfTwo<T>& power, Vec<T> whole, Vec<T> twos, Vec<T> fraction)
      : r_(power, clamp(less_power(whole, power.n - twos) + fraction, -0.35, 0.35)) {}
  FL_INLINE Vec<T> tail() const { return r_.f * r_.f * r_.curve; }
  FL_INLINE Vec<T> scaled(Vec<T> x, Vec<T> mantissa) const {
    return kIsWide ? r_.power.times(x, mantissa) : r_.power.times(x * mantissa);
  }
  ExpReduction<T> r_;
};

// With one scaling, which is quicker without AVX-512. It may give 0 for a subnormal result, and inf
// within a factor 2 of overflow.
template <class T>
using PlainExp = ScaledExp<T, false>;

// With no guard at all, so only for |x| <= kModerateExponent.
template <class T>
class UnguardedExp {
 public:
  FL_INLINE explicit UnguardedExp(Vec<T> x) : value_(ExpReduction<T>(x).value()) {}
  FL_INLINE Vec<T> value() const { return value_; }
  FL_INLINE Vec<T> times(Vec<T> factor) const { return factor * value_; }

 private:
  Vec<T> value_;
};
constexpr double kModerateExponent = 80;

// For a loss whose needs_double holds beyond kModerateExponent.
template <class T>
using ModerateExp = std::conditional_t<kIsFloat<T>, UnguardedExp<T>, ScaledExp<T>>;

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

// Up to 1 it is a fit. Beyond, with e = exp(-2 |x|), tanh |x| = (1 - e) / (1 + e), and the slope
// 4 e / (1 + e)^2 keeps its digits where 1 - tanh^2 would not.
template <class T>
FL_INLINE Dual<T> tanh(Vec<T> x) {
  const Vec<T> square = x * x, value = fma(x * square, rational<TanhFit>(square), x);
  const Dual<T> near = {value, fma(-value, value, 1)};
  const Mask<T> is_far = square > 1;
  if (!any(is_far)) return near;
  const Vec<T> e = exp(-2 * abs(x)), inverse = 1 / (1 + e), share = 2 * e * inverse;
  return {select(is_far, copysign(1 - share, x), near.value),
          select(is_far, 2 * share * inverse, near.slope)};
}

}  // namespace fusedloss
