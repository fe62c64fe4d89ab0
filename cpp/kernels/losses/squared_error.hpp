// A Gaussian of fixed variance: nll = curvature (mean - y)^2 / 2 + constant.
// The squared error itself is curvature 2 and constant 0.
#pragma once

#include "kernels/terms.hpp"

namespace fusedloss {

template <class T>
struct SquaredError : LossBase<T> {
  using V = Vec<T>;
  static constexpr int kOutputs = 1;
  static constexpr double kCost = 0.08;
  V curvature, constant;

  explicit SquaredError(const double* options) : curvature(options[0]), constant(options[1]) {}

  FL_INLINE Terms<T, 1> operator()(V y, V mean) const {
    const V residual = mean - y, grad = curvature * residual;
    return {.value = fma(0.5 * residual, grad, constant), .grad = {grad}, .curvature = {curvature}};
  }
};

}  // namespace fusedloss
