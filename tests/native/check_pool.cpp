// Several callers use the pool at once, with changing thread counts and pauses in which the
// workers fall asleep. Every chunk must run exactly once. Meant for ThreadSanitizer.
#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "runtime/pool.hpp"

using namespace fusedloss;

struct Counter final : Chunks {
  Counter(Index count, int threads) : Chunks(count, threads), runs(count) {}
  void work_on(int thread, Index most) override {
    claim_each(thread, most, [&](Index chunk) {
      ++runs[chunk];
      if (chunk % 8 == 0) std::this_thread::yield();
    });
  }
  void idle() override {}
  std::vector<int> runs;  // plain memory, so that a missing barrier shows as a race
};

int main() {
  std::atomic<int> failed = 0;
  std::vector<std::thread> callers;
  constexpr int kCallers = 3, kJobs = 3000;
  for (int caller = 0; caller < kCallers; ++caller) {
    callers.emplace_back([&failed, caller] {
      for (int job = 0; job < kJobs; ++job) {
        set_thread_count(1 + (job + caller) % 6);
        Counter counter(1 + job % 97, thread_count());
        run_on_pool(counter, job % 3 ? 1e6 : 1e4);
        failed +=
            std::count(counter.runs.begin(), counter.runs.end(), 1) != std::ssize(counter.runs);
        if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }
  for (std::thread& caller : callers) caller.join();
  std::printf("%d passed, %d failed\n", kCallers * kJobs - failed, failed.load());
  return failed != 0;
}
