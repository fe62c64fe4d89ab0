// The thread pool. The caller works too, and waits only for chunks that a worker has begun, so a
// worker that is slow to get a core costs nothing. docs/architecture.md gives the reasons.
#pragma once

#include <algorithm>
#include <atomic>

#include "abi.hpp"

namespace fusedloss {

// Chunks [0, count), claimed one at a time. Each thread begins with a range of its own, which
// keeps data in the same core's cache from call to call, and then helps with the others.
class Chunks {
 public:
  Chunks(Index count, int threads)
      : count_(count),
        threads_(std::min<Index>(count, threads)),
        range_count_(std::min(threads_, kMostRanges)) {
    for (int i = 0; i < range_count_; ++i) {
      ranges_[i].next = count * i / range_count_;
      ranges_[i].end = count * (i + 1) / range_count_;
    }
  }

  Index count() const { return count_; }
  int threads() const { return threads_; }

  // What each thread does, the caller being number 0.
  void work(int thread) { work_on(thread, count_); }
  // Runs at most this many chunks, through claim_each.
  virtual void work_on(int thread, Index most) = 0;
  // Called while the caller waits for the last chunks.
  virtual void idle() = 0;

 protected:
  ~Chunks() = default;

  template <class Run>
  void claim_each(int thread, Index most, const Run& run) {
    for (int i = 0; i < range_count_; ++i) {
      Range& range = ranges_[(thread + i) % range_count_];
      const auto claim = [&] { return __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED); };
      for (Index chunk = claim(); chunk < range.end; chunk = claim()) {
        run(chunk);
        if (--most == 0) return;
      }
    }
  }

 private:
  static constexpr int kMostRanges = 64;
  struct alignas(64) Range {
    Index next, end;
  };
  const Index count_;
  const int threads_, range_count_;
  Range ranges_[kMostRanges];
};

// `nanoseconds` estimates all the chunks on one thread.
void run_on_pool(Chunks& chunks, double nanoseconds);

int thread_count();
void set_thread_count(int threads);

}  // namespace fusedloss
