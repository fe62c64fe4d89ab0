// Huber's loss of a residual r: r^2 / 2 within delta, and delta (|r| - delta / 2) beyond. The
// curvature is that of the parabola that touches it at r and -r, and nowhere lies below it.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"

namespace fusedloss {

template <class T>
struct Huber : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, delta);
  static constexpr std::array kOutputs = {"prediction"};
  static constexpr double kCost = 0.08;
  V delta;

  explicit Huber(Options options) : delta(options.delta) {}

  FL_INLINE Terms<T, 1> operator()(V y, V prediction) const {
    const V residual = prediction - y, grad = clamp(residual, -delta, delta);
    return {.value = grad * fma(-0.5, grad, residual),
            .grad = {grad},
            .curvature = {delta / max(abs(residual), delta)},
            .hessian = {select(grad == residual, 1, 0 * grad)}};
  }
};

}  // namespace fusedloss
