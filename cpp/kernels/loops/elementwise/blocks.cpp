// Takes an element-wise job through its loss, chunk by chunk. A block that float gets wrong is
// done again in double, and one whose sum a double cannot hold is done again at a smaller scale.
#include "kernels/loops/elementwise/check.hpp"
#include "kernels/loops/elementwise/feeder.hpp"
#include "kernels/loops/elementwise/tiling.hpp"

namespace fusedloss {
namespace {

// For each broadcast output, the sum of its gradient and then that of its curvature.
using Sums = std::vector<BroadcastSum>;

bool is_ordinary(double sum) { return std::abs(sum) < kHuge; }

class Chunk {
 public:
  Chunk(const Pass& pass, const BlockEvaluator& evaluator, Sums& sums, Range samples, Index place)
      : pass_(pass), evaluator_(evaluator), sums_(sums), samples_(samples), place_(place) {}

  template <class T>
  Totals run(Shelf& shelf) {
    Scratch scratch(shelf);
    Feeder<T> feeder(pass_, scratch);
    if (hoists_last()) feeder.hoist_last();
    run_buffered(feeder, run_plain(feeder));
    return tally_.totals();
  }

 private:
  bool hoists_last() const {
    const Job& job = pass_.job;
    const View& last = job.outputs[job.output_count - 1];
    const bool is_scalar = last.broadcast && last.flat && step_of(job.shape, last) == 0;
    return is_scalar && evaluator_.hoists_last && job.want != Want::kCurvature &&
           !job.weight.data && !job.upstream.data && !job.values.data &&
           evaluator_.hoists_last(job) &&
           (!job.grads[job.output_count - 1].data ||
            step_of(job.shape, job.grads[job.output_count - 1]) == 0);
  }

  // The weights are checked here unless a pass before has done it.
  Totals weights_of(Range samples) const {
    return pass_.job.want == Want::kValue ? weigh(pass_, samples) : kNoTotals;
  }

  double evaluate(const Block<float>& block) const { return evaluator_.in_float(block); }
  double evaluate(const Block<double>& block) const { return evaluator_.in_double(block); }

  // Works straight on the arrays for as long as they are plain, and returns the samples left.
  template <class T>
  Range run_plain(Feeder<T>& feeder) {
    // Weights that are being checked are used while they are still in cache.
    const bool weighs = pass_.job.want == Want::kValue && pass_.job.weight.data;
    const Index most = weighs ? 2 * kBlock<T> : feeder.kSpan;
    Range left = samples_;
    while (true) {
      const Range span = {left.first, std::min(most, left.count) / feeder.kGroup * feeder.kGroup};
      if (span.count == 0 || !feeder.point(span)) return left;
      if (!run_span(feeder, span)) run_buffered(feeder, span);
      left = {span.end(), left.count - span.count};
    }
  }

  // If it fails, the outputs are as they were.
  template <class T>
  bool run_span(Feeder<T>& feeder, Range span) {
    const auto save = [&](const T* output, T* backup) { std::copy_n(output, span.count, backup); };
    const auto restore = [&](T* output, const T* backup) {
      std::copy_n(backup, span.count, output);
    };
    if (pass_.job.in_place) feeder.for_each_overwritten(save);
    Totals found = weights_of(span);
    found.value = evaluate(feeder.block);
    if (is_ordinary(found.value)) [[likely]] {
      tally_.add(found);
      // No other gradient of a pointed block is summed.
      if (const double* grad = feeder.block.hoisted_grad; grad && !sums_.empty()) {
        sums_[0].add(place_, samples_.first, {span.first, 1}, grad);
      }
      return true;
    }
    if (pass_.job.in_place) feeder.for_each_overwritten(restore);
    return false;
  }

  template <class T>
  void run_buffered(Feeder<T>& feeder, Range samples) {
    for (Index first = samples.first; first < samples.end(); first += kBlock<T>) {
      const Range part = {first, std::min(kBlock<T>, samples.end() - first)};
      Totals found = weights_of(part);
      found.value = feeder.gather(part) ? evaluate(feeder.block) : kNaN;
      if (!is_ordinary(found.value)) [[unlikely]] {
        if constexpr (kIsFloat<T>) {
          redo_in_double(feeder.block.shelf, part);
          continue;
        } else {
          look_closer(feeder.block, part, found);
        }
      }
      feeder.scatter();
      if (!sums_.empty()) add_to_sums(feeder.block, part);
      tally_.add(found);
    }
  }

  [[gnu::noinline]] void redo_in_double(Shelf& shelf, Range samples) {
    Scratch scratch(shelf);
    Feeder<double> feeder(pass_, scratch);
    run_buffered(feeder, samples);
  }

  // The block has a bad sample, or else a sum that is huge, infinite or NaN.
  [[gnu::noinline]] void look_closer(Block<double> block, Range samples, Totals& found) const {
    report(found, check_samples(pass_.job, evaluator_, samples, block.shelf).fault);
    found.value = 0;
    if (faulty(found)) return;
    alignas(64) double weights[kBlock<double>];
    for (Index i = 0; i < block.count; ++i) {
      const double weight = block.weights ? block.weights[i] : 1;
      weights[i] =
          weight == 0 ? 0 : std::max(weight * kHugeScale, std::numeric_limits<double>::min());
    }
    block.want = Want::kValue;
    block.weights = weights;
    block.values = nullptr;
    found.huge_value = evaluate(block);
  }

  template <class T>
  void add_to_sums(const Block<T>& block, Range samples) const {
    auto sum = sums_.begin();
    for (int p = 0; p < pass_.job.output_count; ++p) {
      if (!block.grads[p] || !pass_.job.grads[p].summed) continue;
      sum++->add(place_, samples_.first, samples, block.grads[p]);
      if (block.curvatures[p]) sum++->add(place_, samples_.first, samples, block.curvatures[p]);
    }
  }

  const Pass& pass_;
  const BlockEvaluator& evaluator_;
  Sums& sums_;
  const Range samples_;
  const Index place_;  // in its wave
  Tally tally_;
};

Totals in_memory_order(const Pass& pass, const BlockEvaluator& evaluator) {
  const Job& job = pass.job;
  const bool in_double = pass.in_double || !evaluator.in_float;
  const Index block = in_double ? kBlock<double> : kBlock<float>;
  const double cost = evaluator.cost * 16 / (in_double ? kLanes<double> : kLanes<float>);
  Chunking chunking = usual_chunking({0, job.samples}, cost, block);
  Sums sums;
  for (int p = 0; p < job.output_count; ++p) {
    if (!job.grads[p].data || !job.grads[p].summed) continue;
    const Index least = sums.emplace_back(job.shape, job.grads[p]).least_chunk();
    chunking.size = round_up(std::max(chunking.size, least), block);
    if (job.curvatures[p].data) sums.emplace_back(job.shape, job.curvatures[p]);
  }
  for (BroadcastSum& sum : sums) {
    const Index wave = sum.reserve(chunking.size, ceil_div(job.samples, chunking.size));
    chunking.wave = std::min(chunking.wave, wave);
  }
  const auto run_chunk = [&](Range samples, Index place, const Schedule& own) {
    Chunk chunk(pass, evaluator, sums, samples, place);
    return in_double ? chunk.run<double>(own.shelf()) : chunk.run<float>(own.shelf());
  };
  return pass.schedule.sum(chunking, run_chunk, [&](Range wave) {
    for (BroadcastSum& sum : sums) sum.finish_wave(wave);
  });
}

[[gnu::noinline]] Totals in_tiles(const Pass& pass, const BlockEvaluator& evaluator,
                                  const Tiling& tiling) {
  Totals totals =
      tiling.run([&](const Job& part) { return in_memory_order(pass.for_job(part), evaluator); });
  if (faulty(totals)) totals.fault = check_all(pass, evaluator);  // a tile has no positions
  return totals;
}

}  // namespace

Totals weigh_blocks(const Pass& pass, const BlockEvaluator& evaluator) {
  Totals totals = weigh_all(pass);
  if (pass.job.in_place && !faulty(totals)) totals.fault = check_all(pass, evaluator);
  return totals;
}

Totals evaluate_blocks(const Pass& pass, const BlockEvaluator& evaluator) {
  const std::optional<Tiling> tiling = Tiling::of(pass.job);
  return tiling ? in_tiles(pass, evaluator, *tiling) : in_memory_order(pass, evaluator);
}

}  // namespace fusedloss
