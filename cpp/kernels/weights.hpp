// Checks and adds up sample weights.
#pragma once

#include "kernels/samples.hpp"

namespace fusedloss {

// Adds the weights of samples [first, first + count) to the totals, or reports the bad ones.
template <class T>
void add_weights(const Job& job, const T* weights, Index first, Index count, Totals& totals) {
  constexpr int W = kLanes<T>;
  using Four = Several<T, 4>;
  Wide<Four> sums = 0;
  Vec<Four> least = 0;
  Index i = 0;
  for (; i + 4 * W <= count; i += 4 * W) {
    const Vec<Four> w = Vec<Four>::load(weights + i);
    sums += widen(w), least = min(least, w);
  }
  Wide<T> rest = 0;
  for (; i < count; i += W) {
    const Vec<T> w = Vec<T>::load(weights + i, std::min<Index>(W, count - i), 0);
    rest += widen(w), least = min(least, repeated<Four>(w));
  }
  const double sum = sum_lanes(sums) + sum_lanes(rest);
  totals.weight += sum;
  if (std::isfinite(sum) && !any(least < 0)) return;
  for (i = 0; i < count; ++i) {
    if (weights[i] >= 0 && weights[i] < kInf) continue;
    report(totals, job, Argument::kWeight, first + i, weights[i]);
  }
}

// The checked sum of the weights of samples [first, first + count).
inline Totals weigh(const Job& job, Index first, Index count) {
  constexpr Index kBlock = 2048;
  Totals totals = kNoTotals;
  for (const Index end = first + count; first < end; first += kBlock) {
    const Index n = std::min(kBlock, end - first);
    if (const float* floats = in_place<float>(job.shape, job.weight, first, n)) {
      add_weights(job, floats, first, n, totals);
    } else if (const double* doubles = in_place<double>(job.shape, job.weight, first, n)) {
      add_weights(job, doubles, first, n, totals);
    } else {
      alignas(64) double block[kBlock];
      read_samples(job.shape, job.weight, first, n, block);
      add_weights(job, block, first, n, totals);
    }
  }
  return totals;
}

inline Totals weigh(const Job& job, const Schedule& schedule) {
  if (!job.weight.data) return {0, static_cast<double>(job.samples), kNoTotals.fault};
  return schedule.sum(job.samples, 0.1, 2048,
                      [&](Index first, Index count) { return weigh(job, first, count); });
}

// Runs evaluate(T{}, gradient scale) in the precision that the job and its weights call for.
// A gradient needs the total weight first. A value does not, so it reads the weights only once.
template <class Weigh, class Evaluate>
Totals weigh_and_evaluate(const Job& job, const Weigh& weigh_all, const Evaluate& evaluate) {
  if (job.want == Want::kValue) {
    if (job.in_double) return evaluate(double{}, 0.0);
    const Totals totals = evaluate(float{}, 0.0);
    return beyond_float(totals.weight) ? evaluate(double{}, 0.0) : totals;
  }
  const Totals weighed = weigh_all();
  if (job.want == Want::kWeight || faulty(weighed)) return weighed;
  const double scale = grad_scale(job, weighed.weight);
  const bool wide = job.in_double || beyond_float(weighed.weight);
  return wide ? evaluate(double{}, scale) : evaluate(float{}, scale);
}

}  // namespace fusedloss
