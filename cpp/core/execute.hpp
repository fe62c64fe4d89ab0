// Runs a kernel without the GIL, on the pool or on torch's threads, and listens for Ctrl-C.
#pragma once

#include "abi.hpp"

namespace fusedloss {

// With threads > 0, the job runs on at most that many, and on torch's if it has lent them.
Totals execute(const KernelEntry& kernel, const Job& job, int threads);

// The address of torch_parallel_for, from torch's stable C interface.
void set_torch_launcher(std::uintptr_t address);

}  // namespace fusedloss
