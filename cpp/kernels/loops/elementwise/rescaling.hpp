// Between a booster's raw predictions and a loss's outputs, a block at a time. abi.hpp has the
// terms.
#pragma once

#include "kernels/loops/elementwise/block.hpp"
#include "kernels/math/exp.hpp"

namespace fusedloss {

inline void raw_to_output(const Rescaling rescaling, const double* raw, Index count,
                          double* output) {
  using V = Vec<Group<double>>;
  for (Index i = 0; i < count; i += kLanes<Group<double>>) {
    const V sum = V::load(raw + i) * rescaling.scale + rescaling.start;
    (rescaling.is_logarithm ? exp(sum) : sum).store(output + i);
  }
}

inline void rescale_results(const Rescaling rescaling, const double* output, Index count,
                            double* grads, double* curvatures) {
  using V = Vec<Group<double>>;
  const V least_share = 1 / rescaling.longest_step;
  for (Index i = 0; i < count; i += kLanes<Group<double>>) {
    const V slope = rescaling.is_logarithm ? V::load(output + i) : 1;
    const V grad = V::load(grads + i) * slope, curvature = V::load(curvatures + i) * slope * slope;
    (grad * rescaling.grad_factor).store(grads + i);
    (max(curvature, times_or_zero(least_share, abs(grad))) * rescaling.curvature_factor)
        .store(curvatures + i);
  }
}

}  // namespace fusedloss
