// Finds the bad targets and outputs of an element-wise job. The loop itself only notices that there
// is one.
#pragma once

#include "kernels/loops/elementwise/block.hpp"
#include "kernels/loops/elementwise/rescaling.hpp"
#include "kernels/loops/signature.hpp"

namespace fusedloss {

// The first fault among some samples. It reads the call's own arrays, in double.
inline Totals check_samples(const Job& job, const BlockEvaluator& evaluator, Range samples,
                            Shelf& shelf) {
  using V = Vec<double>;
  constexpr Index kPiece = 512, kGroup = kLanes<Group<double>>;
  Scratch scratch(shelf);
  double* const x = scratch.take<double>((job.target_count + 1) * kPiece);
  double* const flags = x + job.target_count * kPiece;
  Block<double> block(job, shelf, 1);
  for (int c = 0; c < job.target_count; ++c) block.targets[c] = x + c * kPiece;
  block.outputs[job.output_count - 1] = x;
  block.values = flags;

  Totals totals = kNoTotals;
  for (Index first = samples.first; first < samples.end(); first += kPiece) {
    const Index count = std::min(kPiece, samples.end() - first);
    block.count = round_up(count, kGroup);
    const auto read = [&](const View& view, int columns) {
      for (int c = 0; c < columns; ++c)
        Vec<Group<double>>(1).store(x + c * kPiece + block.count - kGroup);
      read_columns(job.shape, view, {first, count}, columns, x, kPiece);
    };
    const auto report_flagged = [&](Argument argument) {
      V found = 0;
      for (Index i = 0; i < count; i += kLanes<double>) found = max(found, V::load(flags + i));
      for (Index i = 0; any(found != 0) && i < count; ++i) {
        double weight = flags[i];
        if (weight != 0 && job.weight.data)
          read_samples(job.shape, job.weight, first + i, 1, &weight);
        if (weight != 0) report(totals, job, argument, first + i, x[i]);
      }
    };
    if (evaluator.flag_targets) {
      read(job.target, job.target_count);
      evaluator.flag_targets(block);
      report_flagged(Argument::kTarget);
    } else if (const Support support = evaluator.support; support.rule) {
      read(job.target, 1);
      for (Index i = 0; i < count; i += kLanes<double>) {
        keep(outside(support, V::load(x + i)), 1).store(flags + i);
      }
      report_flagged(Argument::kTarget);
    }
    if (evaluator.flag_outputs) {
      read(job.outputs[job.output_count - 1], 1);
      if (const Rescaling* all = job.settings->rescalings)
        raw_to_output(all[job.output_count - 1], x, block.count, x);
      evaluator.flag_outputs(block);
      report_flagged(Argument::kLastOutput);
    }
  }
  return totals;
}

// The first fault of all.
inline Fault check_all(const Pass& pass, const BlockEvaluator& evaluator) {
  if (!evaluator.support.rule && !evaluator.flag_targets && !evaluator.flag_outputs) {
    return kNoTotals.fault;
  }
  const auto check = [&](Range chunk, const Schedule& own) {
    return check_samples(pass.job, evaluator, chunk, own.shelf());
  };
  return pass.schedule.sum(usual_chunking({0, pass.job.samples}, 0.15, 512), check).fault;
}

}  // namespace fusedloss
