// The Runtime of one call: it runs a kernel's tasks on the pool, or on torch's threads.
#pragma once

#include <atomic>
#include <cstdint>

#include "abi.hpp"

namespace fusedloss {

class Executor : private Runtime {
 public:
  // With threads > 0, the job runs on at most that many, and on torch's if it has lent them.
  explicit Executor(int threads) : Runtime{parallel_for, interrupted, nullptr}, threads_(threads) {}

  Status run(Run kernel, const Job& job, Outcome& outcome);

 protected:
  ~Executor() = default;
  // Any thread of a long call asks this often. Once it is true, the call ends.
  virtual bool should_stop() = 0;

 private:
  class Shared;
  static void parallel_for(Runtime* runtime, const Tasks& tasks);
  static bool interrupted(Runtime* runtime);

  const int threads_;
  std::atomic<bool> stopped_ = false;
};

// The address of torch_parallel_for, from torch's stable C interface.
void set_torch_launcher(std::uintptr_t address);

}  // namespace fusedloss
