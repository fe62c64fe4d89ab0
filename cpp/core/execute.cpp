#include "core/execute.hpp"

#include <pthread.h>
#include <pybind11/pybind11.h>

#include <chrono>
#include <thread>

#include "core/pool.hpp"

namespace fusedloss {
namespace {

using TorchLauncher = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
TorchLauncher torch_launcher = nullptr;
// OpenMP's threads do not survive a fork, so a child uses the pool.
[[maybe_unused]] const int forget_torch =
    pthread_atfork(nullptr, nullptr, [] { torch_launcher = nullptr; });

// Handing work to a thread that is already watching for it takes about this many nanoseconds.
constexpr double kWorthSharing = 4e3;

// At exit, Python ends a daemon thread that asks for the GIL by unwinding it, which would release
// arrays without the GIL. The thread is parked instead.
void take_gil(PyThreadState* state) {
  struct Park {
    bool unwinding = true;
    ~Park() {
      while (unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  } park;
  PyEval_RestoreThread(state);
  park.unwinding = false;
}

class Execution : public Runtime {
 public:
  Execution(bool release_gil, int threads) : Runtime{parallel_for, interrupted}, threads_(threads) {
    if (!release_gil) return;
    caller_ = std::this_thread::get_id();
    next_poll_ = std::chrono::steady_clock::now() + kPollPeriod;
    state_ = PyEval_SaveThread();
  }

  void finish() {
    if (state_) take_gil(state_);
  }

 private:
  static constexpr std::chrono::milliseconds kPollPeriod{100};

  static bool interrupted(Runtime* runtime) {
    Execution& self = *static_cast<Execution*>(runtime);
    if (self.stopped_.load(std::memory_order_relaxed)) return true;
    if (!self.state_ || std::this_thread::get_id() != self.caller_) return false;
    if (std::chrono::steady_clock::now() < self.next_poll_) return false;
    take_gil(self.state_);
    self.stopped_ = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    self.next_poll_ = std::chrono::steady_clock::now() + kPollPeriod;
    return self.stopped_;
  }

  struct Tasks final : Chunks {
    using Chunks::Chunks;
    Runtime* listener;  // null for a job too short to interrupt
    void (*task)(void*, Index);
    void* context;

    void run(Index chunk) override {
      if (!listener || !interrupted(listener)) task(context, chunk);
    }
    void idle() override {
      if (listener) interrupted(listener);
    }
  };

  static void parallel_for(Runtime* runtime, Index count, double nanoseconds,
                           void (*task)(void*, Index), void* context) {
    const int threads = static_cast<Execution*>(runtime)->threads_;
    const double most = std::max(1.0, 2 * nanoseconds / kWorthSharing);
    Tasks tasks(count, std::min<double>(threads > 0 ? threads : thread_count(), most));
    tasks.listener = nanoseconds > 1e6 ? runtime : nullptr, tasks.task = task,
    tasks.context = context;
    if (tasks.threads() > 1 && (threads == 0 || !torch_launcher))
      return run_on_pool(tasks, nanoseconds);
    if (tasks.threads() > 1) {
      // torch splits its range statically, so each of its items claims chunks.
      const auto item = [](Index begin, Index, void* all) {
        static_cast<Tasks*>(all)->work(begin);
      };
      torch_launcher(0, tasks.threads(), 1, item, &tasks);
    }
    tasks.work(0);
  }

  const int threads_;
  PyThreadState* state_ = nullptr;
  std::thread::id caller_;
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace

Totals execute(const KernelEntry& kernel, const Job& job, int threads) {
  // A call of a few microseconds keeps the GIL: getting it back could take milliseconds.
  const bool brief =
      kernel.family != Family::kLinear && job.samples * std::max<Index>(job.columns, 1) <= 4096;
  Totals totals;
  Execution execution(!brief, threads);
  const Status status = kernel.run(job, execution, totals);
  execution.finish();
  if (PyErr_Occurred()) throw pybind11::error_already_set();
  if (status == Status::kOutOfMemory) throw std::bad_alloc();
  return totals;
}

void set_torch_launcher(std::uintptr_t address) {
  torch_launcher = reinterpret_cast<TorchLauncher>(address);
}

}  // namespace fusedloss
