// The sine and cosine, with a small relative error at their zeros too, and the arctangent.
#pragma once

#include <cmath>

#include "kernels/math/rational.hpp"

namespace fusedloss {

constexpr double kPi = 3.141592653589793;

// For |x| <= pi / 2.
template <class T>
FL_INLINE Vec<T> small_sine(Vec<T> x) {
  return fma(-x * (x * x), rational<SineFit>(x * x), x);
}

// x + shift pi = turns pi + rest, for a shift of 0 or 1/2, with |rest| <= pi / 2. It takes pi in
// parts so short that their multiples are exact, for |x| up to kLargest.
template <class T>
struct HalfTurns {
  static constexpr double kLargest = kIsFloat<T> ? 3e3 : 1e6;
  Mask<T> is_even;
  Vec<T> rest;

  FL_INLINE explicit HalfTurns(Vec<T> x, double shift = 0) : rest(x) {
    const Vec<T> turns = rint(fma(x, 1 / kPi, shift));
    const auto take = [&](auto... parts)
                          FL_ALWAYS { ((rest = fma(turns - shift, -parts, rest)), ...); };
    if constexpr (kIsFloat<T>) {
      take(0x1.92p+1, 0x1.fb4p-11, 0x1.4442d18469899p-23);
    } else {
      take(0x1.921fb544p+1, 0x1.0b4611a6p-33, 0x1.3198a2ep-68, 0x1.b839a252049c1p-103);
    }
    is_even = rint(0.5 * turns) == 0.5 * turns;
  }

  FL_INLINE Vec<T> sine() const {
    const Vec<T> sine = small_sine(rest);
    return select(is_even, sine, -sine);
  }

  // 1 - cos.
  FL_INLINE Vec<T> versine() const {
    const Vec<T> square = rest * rest, versine = square * rational<VersineFit>(square);
    return select(is_even, versine, 2 - versine);
  }
};

// sin(x + shift pi), for any x.
template <class T>
Vec<T> shifted_sine(Vec<T> narrow_x, double shift) {
  using Turns = HalfTurns<Doubles<T>>;
  const Wide<T> x = widen(narrow_x);
  Wide<T> result = Turns(x, shift).sine();
  if (shift == 0) result = select(x == 0, x, result);  // keeps the sign of a zero
  if (any(abs(x) > Turns::kLargest)) {
    double lanes[kLanes<T>];
    x.store(lanes);
    for (double& lane : lanes) lane = shift == 0 ? std::sin(lane) : std::cos(lane);
    result = select(abs(x) > Turns::kLargest, Wide<T>::load(lanes), result);
  }
  return narrow<T>(result);
}

template <class T>
FL_INLINE Vec<T> sin(Vec<T> x) {
  return shifted_sine(x, 0);
}

template <class T>
FL_INLINE Vec<T> cos(Vec<T> x) {
  return shifted_sine(x, 0.5);
}

template <class T>
FL_INLINE Vec<T> arctan(Vec<T> x) {
  const Mask<T> steep = abs(x) > 1;
  const Vec<T> r = select(steep, -1 / x, x), angle = r * rational<ArctanFit>(r * r);
  return select(steep, angle + select(x < 0, -kPi / 2, kPi / 2), angle);
}

}  // namespace fusedloss
