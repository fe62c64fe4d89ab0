// What a row loss gives for each sample: its value, and its further statistics if it has any.
#pragma once

#include "kernels/memory/views.hpp"

namespace fusedloss {

template <class Loss>
concept HasStatistics = requires { Loss::kStatistics; };

// It compares every logit with the label's, which a loop that measures in parts must supply first.
template <class Loss>
concept MayRank = requires(Loss loss) { loss.ranks(); };

// Whether the job asks for this statistic, or has an upstream gradient for it.
inline bool has_statistic(const Job& job, int number) {
  return number < job.statistic_count && job.statistics[number].data;
}

// Those of the loss's rows from `first_row` on, which are these samples.
template <class Loss>
void store_results(const Job& job, const Loss& loss, Index first_row, Range samples) {
  const auto store = [&](const View& view, const auto* results) {
    write_samples(job.shape, view, samples.first, samples.count, results + first_row);
  };
  if (job.values.data) store(job.values, loss.values());
  if constexpr (HasStatistics<Loss>) {
    for (int i = 1; job.want == Want::kValue && i < job.statistic_count; ++i) {
      if (has_statistic(job, i)) store(job.statistics[i], loss.statistic(i));
    }
  }
}

// Those of a masked sample that the loss has not seen.
template <class Loss>
void store_masked_results(const Job& job, Index sample) {
  const auto store = [&](const View& view, double result) {
    write_samples(job.shape, view, sample, 1, &result);
  };
  if (job.values.data) store(job.values, 0);
  if constexpr (HasStatistics<Loss>) {
    for (int i = 1; job.want == Want::kValue && i < job.statistic_count; ++i) {
      if (has_statistic(job, i)) store(job.statistics[i], Loss::kStatistics[i].is_whole ? -1 : 0);
    }
  }
}

}  // namespace fusedloss
