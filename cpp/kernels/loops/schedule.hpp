// Cuts a job into chunks, runs them through the runtime's threads and adds up their totals.
// Chunk bounds depend on the job alone and totals are added in chunk order, so the bits of a
// result never depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "kernels/loops/totals.hpp"
#include "kernels/memory/scratch.hpp"
#include "kernels/simd/float_mode.hpp"

namespace fusedloss {

struct Interrupted {};

// Chunks run in waves of at most this many, which bounds the memory for their totals.
constexpr Index kWave = 256;
constexpr Index kAnyThreads = 1 << 20;

struct Chunking {
  Range samples;
  double nanoseconds_each;
  Index size;
  Index wave = kWave;
  Index most_threads = kAnyThreads;
};

// Chunks of whole `units`: a few microseconds of work, or more for a job that would need many
// waves, but never so much that Ctrl-C has to wait.
[[gnu::noinline]] inline Chunking usual_chunking(Range samples, double nanoseconds_each,
                                                 Index unit) {
  const double whole = samples.count * nanoseconds_each;
  if (whole < 4e3) return {samples, nanoseconds_each, std::max<Index>(samples.count, 1)};
  const double nanoseconds = std::clamp(whole / kWave, 2e3, 2e5);
  const Index size = round_up(static_cast<Index>(nanoseconds / nanoseconds_each) + 1, unit);
  return {samples, nanoseconds_each, size};
}

// A task gets a schedule of its own, on which everything runs in its thread and on its shelf.
class Schedule {
 public:
  Schedule(Runtime& runtime, Subnormals subnormals)
      : runtime_(runtime), shelf_(runtime.shelf), subnormals_(subnormals) {}

  Shelf& shelf() const { return *shelf_; }
  void keep_subnormals() { subnormals_ = Subnormals::kKeep; }

  // Runs task(i, its own schedule) for i in [0, count).
  template <class Task>
  void each(Index count, double nanoseconds, const Task& task,
            Index most_threads = kAnyThreads) const {
    struct Context {
      const Task& task;
      const Schedule& outer;
      std::atomic<bool> out_of_memory = false;
    } context{task, *this};
    const auto run = [](void* pointer, Index i, Shelf& shelf) {
      Context& context = *static_cast<Context*>(pointer);
      if (context.out_of_memory.load(std::memory_order_relaxed)) return;
      const FloatMode mode(context.outer.subnormals_);
      try {
        context.task(i, context.outer.within_task(shelf));
      } catch (const std::bad_alloc&) {
        context.out_of_memory = true;
      } catch (const Interrupted&) {  // the check below finds it again
      }
    };
    if (serial_ || count == 1) {
      for (Index i = 0; i < count; ++i) run(&context, i, *shelf_);
    } else {
      runtime_.parallel_for(&runtime_, {run, &context, count, nanoseconds, most_threads});
    }
    if (context.out_of_memory) throw std::bad_alloc();
    check_interrupt();
  }

  // A long task calls this now and then.
  void check_interrupt() const {
    if (runtime_.interrupted(&runtime_)) throw Interrupted();
  }

  // The sum of part(chunk, its place in its wave, its own schedule) over the chunks. Calls
  // after_wave(the wave's samples) on the caller's thread.
  template <class Part, class AfterWave>
  Totals sum(const Chunking& chunking, const Part& part, const AfterWave& after_wave) const {
    const Index size = chunking.size, last = chunking.samples.end();
    Tally tally;
    Totals parts[kWave];
    for (Index first = chunking.samples.first; first < last; first += chunking.wave * size) {
      const Range wave = {first, std::min(last - first, chunking.wave * size)};
      const Index count = wave.count <= size ? 1 : ceil_div(wave.count, size);
      const auto task = [&](Index i, const Schedule& own) {
        parts[i] = part(Range{first + i * size, std::min(size, wave.count - i * size)}, i, own);
      };
      each(count, wave.count * chunking.nanoseconds_each, task, chunking.most_threads);
      for (Index i = 0; i < count; ++i) tally.add(parts[i]);
      after_wave(wave);
    }
    return tally.totals();
  }

  // The sum of part(chunk, its own schedule).
  template <class Part>
  Totals sum(const Chunking& chunking, const Part& part) const {
    const auto placed = [&](Range chunk, Index, const Schedule& own) { return part(chunk, own); };
    return sum(chunking, placed, [](Range) {});
  }

 private:
  Schedule within_task(Shelf& shelf) const {
    Schedule inner = *this;
    inner.shelf_ = &shelf;
    inner.serial_ = true;
    return inner;
  }

  Runtime& runtime_;
  Shelf* shelf_;
  Subnormals subnormals_;
  bool serial_ = false;
};

}  // namespace fusedloss
