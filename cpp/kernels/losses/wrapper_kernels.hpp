// The kernels of the losses that are built on others, or on a family of a location and a scale.
#pragma once

#include <vector>

#include "abi.hpp"

namespace fusedloss {

std::vector<KernelEntry> wrapper_kernels();

}  // namespace fusedloss
