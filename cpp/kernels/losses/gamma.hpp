// Gamma with mean exp(eta) and shape k. With r = log y - eta and Stirling's remainder S,
//   nll = k (exp(r) - 1 - r) + log y + (log(2 pi) - log k) / 2 + S(k),
// in which nothing of size k log k is left to cancel.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/gamma.hpp"

namespace fusedloss {

template <class T>
struct Gamma : ElementwiseLoss {
  using V = Vec<T>;
  using Parameter = GammaArgument<T>;
  FL_OPTIONS(FixedOptions, shape);
  static constexpr std::array kOutputs = {"log_mean", "log_shape"};
  static constexpr Support kSupport = kPositive;
  static constexpr double kCost = 1.0;

  // Within these bounds exp(r) and the shape are finite floats.
  static FL_INLINE Mask<T> needs_double(V y, V eta, V log_shape) {
    return (max(abs(eta), abs(log_shape)) > 40) | (y > 1e17);
  }

  static FL_INLINE Terms<T, 2> terms(V y, V eta, const Parameter& k) {
    const V ratio = ModerateExp<T>(-eta).times(y);
    const NormalLog<T> r(ratio);
    V log_y = -r.taken_from(-eta), stiffness = k.value * ratio;
    V deviance = k.value * r.taken_from(ratio - 1), excess = k.value * (ratio - 1);
    if constexpr (!kIsFloat<T>) {  // an infinite shape times 0
      deviance = keep(ratio != 1, deviance);
      excess = keep(ratio != 1, excess);
    }
    // exp(r) may leave the range where k exp(r) and k r do not.
    const Mask<T> far =
        kIsFloat<T> ? ratio < 1e-37 : (ratio < 1e-307) | (ratio > 1e307) | (abs(eta) > 1400);
    if (any(far)) [[unlikely]] {
      const Log<T> own(y);
      log_y = select(far, own.value(), log_y);
      stiffness = select(far, own.x_over_exp(eta).times(k.value), stiffness);
      excess = select(far, select(ratio < 1, -k.value, stiffness), excess);
      deviance =
          select(far, select(ratio < 1, k.value * (own.taken_from(eta) - 1), stiffness), deviance);
    }
    const V by_shape = deviance + (k.remainder.slope - 0.5);
    const V information = shape_information(k.value);
    return {.value = deviance + (log_y + (fma(-0.5, k.log, kHalfLog2Pi) + k.remainder.value)),
            .grad = {-excess, by_shape},
            .curvature = {k.value, information},
            .hessian = {stiffness, -excess, deviance + (k.remainder.slope + (information - 0.5))}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V eta, V log_shape) const {
    return terms(y, eta, {log_shape, ModerateExp<T>(log_shape).value()});
  }
};

}  // namespace fusedloss
