#include "runtime/executor.hpp"

#include "runtime/isa.hpp"
#include "runtime/platform.hpp"
#include "runtime/pool.hpp"
#include "runtime/shelves.hpp"

namespace fusedloss {
namespace {

using TorchLauncher = std::int32_t (*)(Index, Index, Index, void (*)(Index, Index, void*), void*);
TorchLauncher torch_launcher = nullptr;

// Handing work to a thread that is already watching for it takes about this many nanoseconds.
constexpr double kWorthSharing = 4e3;
// Tasks that are shorter than this in all do not listen for an interruption.
constexpr double kWorthInterrupting = 1e6;

}  // namespace

// A kernel's tasks as chunks for several threads.
class Executor::Shared final : public Chunks {
 public:
  Shared(Executor& executor, const Tasks& tasks, int threads)
      : Chunks(tasks.count, threads), executor_(executor), tasks_(tasks) {}

  void work_on(int thread, Index most) override {
    if (thread == 0) return work_with(thread, most, *executor_.shelf);
    // A thread that could not report a lack of memory leaves the work to the others.
    if (platform::prepare_to_throw(library().count_exceptions))
      work_with(thread, most, ShelfLoan(thread).shelf());
  }

  void idle() override { stopped(); }

 private:
  void work_with(int thread, Index most, Shelf& shelf) {
    claim_each(thread, most, [&](Index chunk) {
      if (!stopped()) tasks_.run(tasks_.context, chunk, shelf);
    });
  }

  bool stopped() { return tasks_.nanoseconds > kWorthInterrupting && interrupted(&executor_); }

  Executor& executor_;
  const Tasks tasks_;
};

Status Executor::run(Run kernel, const Job& job, Outcome& outcome) {
  Status status;
  {
    const ShelfLoan loan(0);
    shelf = &loan.shelf();
    status = kernel(job, *this, outcome);
  }
  trim_shelves();
  return status;
}

bool Executor::interrupted(Runtime* runtime) {
  Executor& self = *static_cast<Executor*>(runtime);
  if (self.stopped_.load(std::memory_order_relaxed)) return true;
  if (!self.should_stop()) return false;
  self.stopped_ = true;
  return true;
}

void Executor::parallel_for(Runtime* runtime, const Tasks& tasks) {
  Executor& self = *static_cast<Executor*>(runtime);
  const Index allowed = self.threads_ > 0 ? self.threads_ : thread_count();
  const double useful = std::max(1.0, 2 * tasks.nanoseconds / kWorthSharing);
  Shared shared(self, tasks, std::min<double>(std::min(allowed, tasks.most_threads), useful));
  if (shared.threads() > 1 && (self.threads_ == 0 || !torch_launcher)) {
    return run_on_pool(shared, tasks.nanoseconds);
  }
  if (shared.threads() > 1) {
    // torch splits its range statically, so each of its items claims chunks.
    const auto item = [](Index begin, Index, void* all) { static_cast<Shared*>(all)->work(begin); };
    torch_launcher(0, shared.threads(), 1, item, &shared);
  }
  shared.work(0);
}

void set_torch_launcher(std::uintptr_t address) {
  torch_launcher = reinterpret_cast<TorchLauncher>(address);
  // OpenMP's threads do not survive a fork, so a child uses the pool.
  platform::after_fork_in_child([] { torch_launcher = nullptr; });
}

}  // namespace fusedloss
