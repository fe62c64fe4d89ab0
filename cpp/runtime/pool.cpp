#include "runtime/pool.hpp"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "runtime/platform.hpp"

namespace fusedloss {
namespace {

using Clock = std::chrono::steady_clock;
using Nanoseconds = std::chrono::duration<double, std::nano>;
using namespace std::chrono_literals;

// A worker watches for the next job this long before it sleeps.
constexpr auto kWatch = 100us;
// Waking a worker costs tens of microseconds, so a shorter job leaves it asleep.
constexpr Nanoseconds kWorthWaking = 100us;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// A kernel's estimate is for a recent CPU and cached data, and can be eight times too low. So the
// caller runs one chunk, and judges the rest by it.
bool proves_worth_waking(Chunks& chunks) {
  const auto start = Clock::now();
  chunks.work_on(0, 1);
  return (Clock::now() - start) * (chunks.count() - 1) > kWorthWaking;
}

class Pool {
 public:
  void run(Chunks& chunks, Nanoseconds estimate) {
    // A second caller, or a signal handler inside the first, works alone.
    if (taken_.exchange(true, std::memory_order_acquire)) return chunks.work(0);
    job_ = &chunks;
    wanted_ = chunks.threads();
    ++generation_;
    // Calls in quick succession keep a worker awake, which pays for waking it once.
    const bool follows_closely = Clock::now() - finished_ < kWatch / 2;
    if (follows_closely || estimate > kWorthWaking || proves_worth_waking(chunks))
      wake(chunks.threads() - 1);
    chunks.work(0);
    job_ = nullptr;
    for (int spins = 0; inside_ != 0; ++spins) {
      if (spins < 1000) {
        relax();
      } else {  // the worker may be waiting for this very core
        chunks.idle();
        std::this_thread::yield();
      }
    }
    finished_ = Clock::now();
    taken_.store(false, std::memory_order_release);
  }

 private:
  struct Worker {
    std::mutex mutex;
    std::condition_variable bell;
    std::atomic<bool> asleep = false;
  };

  void wake(int count) {
    while (std::ssize(workers_) < count && hire()) {
    }
    for (int i = 0; i < std::min<int>(count, workers_.size()); ++i) {
      Worker& worker = workers_[i];
      if (!worker.asleep) continue;
      {
        const std::lock_guard lock(worker.mutex);
      }
      worker.bell.notify_one();
    }
  }

  // If the system has no thread to give, the job runs on those there are.
  bool hire() {
    const std::size_t before = workers_.size();
    try {
      std::thread([this, &worker = workers_.emplace_back(), before] {
        serve(worker, before + 1);
      }).detach();
      return true;
    } catch (const std::exception&) {
      if (workers_.size() > before) workers_.pop_back();
      return false;
    }
  }

  [[noreturn]] void serve(Worker& self, int number) {
    for (unsigned seen = generation_;; seen = wait_past(self, number, seen)) {
      ++inside_;
      if (Chunks* chunks = job_; chunks && number < chunks->threads()) chunks->work(number);
      --inside_;
    }
  }

  unsigned wait_past(Worker& self, int number, unsigned seen) {
    const auto called = [&] { return generation_ != seen && number < wanted_; };
    for (const auto until = Clock::now() + kWatch; Clock::now() < until;) {
      for (int spins = 0; spins < 64; ++spins) {
        if (called()) return generation_;
        relax();
      }
      std::this_thread::yield();
    }
    std::unique_lock lock(self.mutex);
    self.asleep = true;
    self.bell.wait(lock, called);
    self.asleep = false;
    return generation_;
  }

  alignas(64) std::atomic<Chunks*> job_ = nullptr;
  std::atomic<unsigned> generation_ = 0;
  std::atomic<int> wanted_ = 0;
  std::atomic<int> inside_ = 0;  // workers that may be looking at job_
  alignas(64) std::atomic<bool> taken_ = false;
  std::deque<Worker> workers_;
  Clock::time_point finished_;
};

// Never destroyed: its workers outlive the interpreter. A forked child has none of them, and
// starts afresh in the same memory.
alignas(Pool) char pool_memory[sizeof(Pool)];
Pool* const pool = [] {
  platform::after_fork_in_child([] { new (pool_memory) Pool; });
  return new (pool_memory) Pool;
}();

std::atomic<int> threads_allowed = 1;

}  // namespace

void run_on_pool(Chunks& chunks, double nanoseconds) {
  pool->run(chunks, Nanoseconds(nanoseconds));
}

int thread_count() { return threads_allowed.load(std::memory_order_relaxed); }

void set_thread_count(int threads) { threads_allowed = std::max(threads, 1); }

}  // namespace fusedloss
