// Runs a kernel without the GIL, on the pool or on torch's threads, and listens for Ctrl-C.
#pragma once

#include "abi.hpp"

namespace fusedloss {

// With torch_threads > 0, the job runs on that many of torch's threads.
Totals execute(const KernelEntry& kernel, const Job& job, int torch_threads);

// The address of torch_parallel_for, from torch's stable C interface.
void set_torch_launcher(std::uintptr_t address);

}  // namespace fusedloss
