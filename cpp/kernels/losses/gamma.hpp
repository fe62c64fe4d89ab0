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
    const Log<T> log_y(y);
    const V r = -log_y.taken_from(eta);
    const ScaledExp<T> ratio = log_y.x_over_exp(eta);
    V deviance = times_or_zero(ratio.remainder(r), k.value);
    V excess = times_or_zero(ratio.minus_one(), k.value);
    if constexpr (!kIsFloat<T>) {
      // exp(r) may overflow where k exp(r) does not, and the other terms are lost beside it.
      if (const Mask<T> huge = r > 700; any(huge)) {
        deviance = select(huge, ratio.times(k.value), deviance);
        excess = select(huge, deviance, excess);
      }
    }
    const V by_shape = deviance + (k.remainder.slope - 0.5);
    const V information = shape_information(k.value);
    return {.value = deviance + (log_y.value() + fma(-0.5, k.log, kHalfLog2Pi) + k.remainder.value),
            .grad = {-excess, by_shape},
            .curvature = {k.value, information},
            .hessian = {ratio.times(k.value), -excess,
                        deviance + (k.remainder.slope + (information - 0.5))}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V eta, V log_shape) const {
    return terms(y, eta, {log_shape, exp(log_shape)});
  }
};

}  // namespace fusedloss
