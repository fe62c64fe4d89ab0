// A Gaussian of fixed variance: nll = curvature (mean - y)^2 / 2 + constant.
// The squared error itself is curvature 2 and constant 0.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"

namespace fusedloss {

template <class T>
struct SquaredError : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, curvature, constant);
  static constexpr std::array kOutputs = {"mean"};
  static constexpr double kCost = 0.08;
  V curvature, constant;

  explicit SquaredError(Options options)
      : curvature(options.curvature), constant(options.constant) {}

  FL_INLINE Terms<T, 1> operator()(V y, V mean) const {
    const V residual = mean - y, grad = curvature * residual;
    return {.value = fma(0.5 * residual, grad, constant),
            .grad = {grad},
            .curvature = {curvature},
            .hessian = {curvature}};
  }
};

}  // namespace fusedloss
