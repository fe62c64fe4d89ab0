// Cuts a job into chunks, runs them through the core's threads and adds up their totals.
// Chunk bounds depend on the job alone and totals are added in chunk order, so the bits of a
// result never depend on the number of threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <new>
#include <tuple>

#include "kernels/float_mode.hpp"
#include "kernels/vec.hpp"

namespace fusedloss {

constexpr Totals kNoTotals = {0, 0, {Argument::kNone, 0, 0}};

inline bool faulty(const Totals& totals) { return totals.fault.argument != Argument::kNone; }

// Keeps the fault that comes first.
inline void report(Totals& totals, const Fault& fault) {
  const Fault& kept = totals.fault;
  if (std::tie(fault.argument, fault.rank) < std::tie(kept.argument, kept.rank)) {
    totals.fault = fault;
  }
}

// Adds totals, and carries the rounding errors along (Knuth's two-sum).
class Tally {
 public:
  void add(const Totals& part) {
    add(sum_.value, value_error_, part.value);
    add(sum_.weight, weight_error_, part.weight);
    report(sum_, part.fault);
  }
  Totals totals() const {
    return {sum_.value + value_error_, sum_.weight + weight_error_, sum_.fault};
  }

 private:
  static void add(double& sum, double& error, double x) {
    const double next = sum + x, taken = next - sum;
    if (std::isfinite(next)) error += (sum - (next - taken)) + (x - taken);
    sum = next;
  }
  Totals sum_ = kNoTotals;
  double value_error_ = 0, weight_error_ = 0;
};

// What multiplies each sample's gradient. With nothing to divide by, the gradient is 0.
inline double grad_scale(const Job& job, double total_weight) {
  const double divisor = job.divisor != 0 ? job.divisor : total_weight;
  return divisor > 0 ? 1 / divisor : 0;
}

// Whether weights with this sum are too large or too small for float arithmetic.
inline bool beyond_float(double total_weight) {
  return total_weight > 1e20 || (total_weight > 0 && total_weight < 1e-15);
}

struct Interrupted {};

class Schedule {
 public:
  // Chunks run in waves of at most this many, which bounds the memory for their totals.
  static constexpr Index kWave = 256;

  Schedule(Runtime& runtime, Subnormals subnormals) : runtime_(runtime), subnormals_(subnormals) {}

  // The same schedule for use inside a task, where everything runs on that task's thread.
  Schedule nested() const {
    Schedule inner = *this;
    inner.serial_ = true;
    return inner;
  }

  // Runs task(i) for i in [0, count).
  template <class Task>
  void each(Index count, double nanoseconds, const Task& task) const {
    struct Context {
      const Task& task;
      Subnormals subnormals;
      std::atomic<bool> out_of_memory = false;
    } context{task, subnormals_};
    const auto run = [](void* pointer, Index i) {
      Context& context = *static_cast<Context*>(pointer);
      const FloatMode mode(context.subnormals);
      try {
        context.task(i);
      } catch (const std::bad_alloc&) {
        context.out_of_memory = true;
      } catch (const Interrupted&) {  // the check below finds it again
      }
    };
    if (serial_ || count == 1) {
      for (Index i = 0; i < count; ++i) run(&context, i);
    } else {
      runtime_.parallel_for(&runtime_, count, nanoseconds, run, &context);
    }
    if (context.out_of_memory) throw std::bad_alloc();
    check_interrupt();
  }

  // A long task calls this now and then.
  void check_interrupt() const {
    if (runtime_.interrupted(&runtime_)) throw Interrupted();
  }

  // Samples to a chunk, in whole `units`: a few microseconds of work, or more for a job that
  // would need many waves, but never so much that Ctrl-C has to wait.
  static Index chunk_size(Index samples, double nanoseconds_each, Index unit) {
    const double whole = samples * nanoseconds_each;
    if (whole < 4e3) return std::max<Index>(samples, 1);
    const double nanoseconds = std::clamp(whole / kWave, 2e3, 2e5);
    return round_up(static_cast<Index>(nanoseconds / nanoseconds_each) + 1, unit);
  }

  // The sum of part(first, count, place in its wave) over chunks of the samples. Calls
  // after_wave(first, end) on the caller's thread.
  template <class Part, class AfterWave>
  Totals sum(Index samples, Index chunk, double nanoseconds_each, const Part& part, Index wave,
             const AfterWave& after_wave) const {
    Tally tally;
    Totals parts[kWave];
    for (Index first = 0; first < samples; first += wave * chunk) {
      const Index end = std::min(samples, first + wave * chunk);
      const Index count = end - first <= chunk ? 1 : ceil_div(end - first, chunk);
      each(count, (end - first) * nanoseconds_each, [&](Index i) {
        parts[i] = part(first + i * chunk, std::min(chunk, end - first - i * chunk), i);
      });
      for (Index i = 0; i < count; ++i) tally.add(parts[i]);
      after_wave(first, end);
    }
    return tally.totals();
  }

  // The sum of part(first, count) over chunks of whole `units`.
  template <class Part>
  Totals sum(Index samples, double nanoseconds_each, Index unit, const Part& part) const {
    return sum(
        samples, chunk_size(samples, nanoseconds_each, unit), nanoseconds_each,
        [&](Index first, Index count, Index) { return part(first, count); }, kWave,
        [](Index, Index) {});
  }

 private:
  Runtime& runtime_;
  Subnormals subnormals_;
  bool serial_ = false;
};

// A kernel's entry point. No exception crosses into the core.
template <Totals (*kRun)(const Job&, Runtime&)>
Status guarded(const Job& job, Runtime& runtime, Totals& totals) {
  const FloatMode mode(Subnormals::kKeep);
  try {
    totals = kRun(job, runtime);
    const double divisor = job.divisor != 0 ? job.divisor : totals.weight;
    totals.value = divisor > 0 ? totals.value / divisor : 0;
    return Status::kDone;
  } catch (const std::bad_alloc&) {
    return Status::kOutOfMemory;
  } catch (const Interrupted&) {
    return Status::kInterrupted;
  }
}

}  // namespace fusedloss
