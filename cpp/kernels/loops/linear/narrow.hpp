// Any loss after a linear layer that has few outputs, or whose input is sparse. Such a layer is
// bound by reading its input, so a block of rows goes forward, through the loss and back while it
// is in cache. The loss runs its own loop on the block, and is not compiled again.
#pragma once

#include "kernels/loops/passes.hpp"

namespace fusedloss {

// Past this many outputs, a packed matrix product is faster for a dense input.
constexpr Index kMostNarrowOutputs = 32;

// The two passes of a Loop, around those of `loss`.
Totals weigh_after_layer(const Pass& pass, const Loop& loss);
Totals evaluate_after_layer(const Pass& pass, const Loop& loss);

template <const Loop& kLoss>
Status run_after_layer(const Job& job, Runtime& runtime, Outcome& outcome) {
  static constexpr Loop kLoop = {
      .subnormals = kLoss.subnormals,
      .weigh = [](const Pass& pass) { return weigh_after_layer(pass, kLoss); },
      .evaluate = [](const Pass& pass) { return evaluate_after_layer(pass, kLoss); }};
  return run_passes(kLoop, job, runtime, outcome);
}

}  // namespace fusedloss
