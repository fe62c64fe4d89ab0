// Runs a kernel without the GIL, and listens for Ctrl-C.
#pragma once

#include "abi.hpp"

namespace fusedloss {

// A `brief` call keeps the GIL, because getting it back could take milliseconds.
Outcome execute(Run kernel, const Job& job, int threads, bool brief);

}  // namespace fusedloss
