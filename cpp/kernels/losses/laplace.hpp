// Laplace with scale b: nll = |location - y| / b + log(2 b). The gradient is 0 at the kink.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/exp.hpp"

namespace fusedloss {

template <class T>
struct Laplace : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(FixedOptions, scale);
  static constexpr std::array kOutputs = {"location", "log_scale"};
  static constexpr double kCost = 0.2;
  static constexpr bool kHoistsLast = true;

  struct Parameter {
    V log;
    ModerateExp<T> inverse;
    static FL_INLINE Parameter fixed(double scale) {
      // The second factor puts back what rounding the logarithm to T has lost.
      const Scalar<T> log = std::log(scale);
      return {log, ModerateExp<T>(-log), std::exp(static_cast<double>(log)) / scale};
    }
    V correction = 1;
  };

  static FL_INLINE Mask<T> needs_double(V, V, V log_scale) {
    return abs(log_scale) > kModerateExponent;
  }

  static FL_INLINE Terms<T, 2> terms(V y, V location, const Parameter& b) {
    const V residual = location - y, inverse = b.inverse.value() * b.correction;
    const V z = b.inverse.times(abs(residual)) * b.correction;
    const V at_kink = keep(residual != residual, kNaN);
    const V pull = select(abs(residual) > 0, copysign(inverse, residual), residual);  // 0 or NaN
    return {.value = z + (b.log + kLog2),
            .grad = {pull, 1 - z},
            .curvature = {inverse * inverse, 1},
            .hessian = {at_kink, -pull, z}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V location, V log_scale) const {
    return terms(y, location, {log_scale, ModerateExp<T>(-log_scale)});
  }
};

}  // namespace fusedloss
