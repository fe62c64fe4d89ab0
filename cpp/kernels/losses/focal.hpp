// The focal factor F = miss^gamma, where miss is the probability of a wrong answer.
#pragma once

#include "kernels/math/log.hpp"

namespace fusedloss {

// For a positive gamma.
template <class T>
FL_INLINE Vec<T> focal_factor(Vec<T> miss, double gamma) {
  if (gamma == 2) return miss * miss;
  return exp_nonpositive(gamma * log(miss));
}

}  // namespace fusedloss
