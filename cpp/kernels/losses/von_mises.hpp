// Von Mises's distribution of an angle, with concentration k. With r = location - y,
//   nll = k (1 - cos r) + log(2 pi exp(-k) I0(k)),
// in which neither term has a part of size k left to cancel.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/bessel.hpp"
#include "kernels/math/log.hpp"
#include "kernels/math/trigonometry.hpp"

namespace fusedloss {

template <class T>
struct VonMises : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(FixedOptions, concentration);
  static constexpr std::array kOutputs = {"location", "log_concentration"};
  static constexpr double kCost = 0.9;

  struct Parameter {
    V log, value;
    Bessel<T> bessel = Bessel<T>(value);
    V constant = fma(0.5, fusedloss::log(bessel.scaled_square()), 2 * kHalfLog2Pi);
    V gap = bessel.gap(), bend = bessel.bend(value);
    // k A(k), through A / k = 1 - A^2 - A', which cancels nowhere.
    V information = fma(value * gap, value * (2 - gap), -bend);
    static FL_INLINE Parameter fixed(double k) { return {std::log(k), k}; }
  };

  static FL_INLINE Mask<T> needs_double(V y, V location, V log_k) {
    return (abs(location - y) > HalfTurns<T>::kLargest) | (log_k > 40);
  }

  static FL_INLINE Terms<T, 2> terms(V y, V location, const Parameter& k) {
    // Two angles may be close on the circle and a turn apart as numbers. So what rounding their
    // difference has lost (Knuth's two-sum) is put back once the turns are off.
    const V r = location - y, taken = r - location, lost = (location - (r - taken)) - (y + taken);
    HalfTurns<T> turns(r);
    turns.rest += lost;
    V sine = turns.sine(), versine = turns.versine();
    if constexpr (!kIsFloat<T>) {
      if (const Mask<T> far = abs(r) > turns.kLargest; any(far)) {
        const V s = sin(0.5 * r), c = cos(0.5 * r), ds = sin(0.5 * lost), dc = cos(0.5 * lost);
        const V half = fma(s, dc, c * ds);  // the sine of half the angle
        sine = select(far, 2 * half * fma(c, dc, -s * ds), sine);
        versine = select(far, 2 * half * half, versine);
      }
    }
    const V by_k = k.value * (versine - k.gap);
    return {.value = fma(k.value, versine, k.constant),
            .grad = {k.value * sine, by_k},
            .curvature = {k.information, k.bend},
            .hessian = {k.value * (1 - versine), k.value * sine, by_k + k.bend}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V location, V log_k) const {
    // Past exp(700), the constant goes on falling by half of the logarithm.
    Terms<T, 2> result = terms(y, location, {log_k, PlainExp<T>(min(log_k, 700)).value()});
    if constexpr (!kIsFloat<T>) result.value -= 0.5 * clamp(log_k - 700, 0, 1e300);
    return result;
  }
};

}  // namespace fusedloss
