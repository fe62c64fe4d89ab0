// The pinball loss at a level t: t (y - q) below the target, and (1 - t) (q - y) above it. The
// gradient is 0 at the kink. The curvature is the asymmetric Laplace distribution's information.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"

namespace fusedloss {

template <class T>
struct Quantile : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, level);
  static constexpr std::array kOutputs = {"quantile"};
  static constexpr double kCost = 0.08;
  V below, above;  // the slopes

  explicit Quantile(Options options) : below(-options.level), above(1 - options.level) {}

  FL_INLINE Terms<T, 1> operator()(V y, V quantile) const {
    const V residual = quantile - y, slope = select(residual < 0, below, above);
    // Off the kink this is the slope. At the kink, and for a NaN, it is the residual itself.
    const V grad = select(abs(residual) > 0, slope, residual);
    return {.value = slope * residual,
            .grad = {grad},
            .curvature = {-below * above},
            .hessian = {0 * grad}};
  }
};

}  // namespace fusedloss
