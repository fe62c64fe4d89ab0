// The labels and weights of a run of rows: read, checked and masked.
#pragma once

#include "kernels/scratch.hpp"
#include "kernels/weights.hpp"

namespace fusedloss {

// Each array is padded to whole vectors with masked rows.
template <class T>
struct RowTargets {
  static constexpr int W = kLanes<T>;
  double* weights;  // the sample weight, or 0 for a masked row
  double* labels;   // -1 for a masked row
  T* masses;        // the label's class weight, if there are class weights
  T* live;          // 0 for a masked row, else 1

  RowTargets(Scratch& scratch, Index rows) {
    const Index pitch = round_up(rows, 16);
    weights = scratch.take<double>(2 * pitch), labels = weights + pitch;
    masses = scratch.take<T>(2 * pitch), live = masses + pitch;
  }

  // Adds the sample weights to the totals.
  void read_weights(const Job& job, Index first, Index rows, Totals& totals) const {
    if (job.weight.data) {
      read_samples(job.shape, job.weight, first, rows, weights);
      add_weights(job, weights, first, rows, totals);
    } else {
      std::fill_n(weights, rows, 1);
      totals.weight += rows;
    }
    mark_live(rows);
  }

  // Adds the rows' weights, class weights included, to the totals.
  void read_labels(const Job& job, Index first, Index rows, Totals& totals) const {
    using V = Vec<double>;
    double *const weight = weights, *const label = labels;
    const bool weighted = job.weight.data;
    const V ignored = job.settings->ignore_index, classes = static_cast<double>(job.classes);
    const Index padded = round_up(rows, kLanes<double>);
    ignored.store(label + padded - kLanes<double>);
    read_samples(job.shape, job.target, first, rows, label);
    if (weighted) {
      Totals checked = kNoTotals;
      read_samples(job.shape, job.weight, first, rows, weight);
      add_weights(job, weight, first, rows, checked);
      report(totals, checked.fault);
    }
    const bool floating = job.target.type <= Type::kFloat64;
    V sum = 0;
    for (Index r = 0; r < rows; r += kLanes<double>) {
      const V y = V::load(label + r), w = weighted ? V::load(weight + r) : 1;
      Mask<double> counts = y != ignored, valid = (y >= 0) & (y < classes);
      if (weighted) counts = counts & (w != 0);
      if (floating) valid = valid & (y == rint(y));
      if (any(counts & !valid)) [[unlikely]] {
        report_labels(job, first + r, counts & !valid, y, totals);
      }
      select(counts & valid, y, -1).store(label + r);
      keep(counts & valid, w).store(weight + r);
      sum += keep(counts & valid, w);
    }
    totals.weight += job.settings->class_weights ? look_up_masses(job, rows) : sum_lanes(sum);
    mark_live(rows);
  }

  void mark_live(Index rows) const {
    double* const weight = weights;
    T* const flags = live;
    for (Index r = rows; r % W != 0; ++r) weight[r] = 0;
    for (Index r = 0; r < rows; r += W) {
      Wide<T> w = Wide<T>::load(weight + r);
      for (Vec<double>& part : w.parts) part = keep(part != 0, 1);
      w.narrow().store(flags + r);
    }
  }

 private:
  double look_up_masses(const Job& job, Index rows) const {
    double sums[4] = {};
    for (Index r = 0; r < rows; ++r) {
      const double mass = job.settings->class_weights[std::max<Index>(labels[r], 0)];
      masses[r] = mass;
      sums[r % 4] += weights[r] * mass;
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  [[gnu::cold, gnu::noinline]] static void report_labels(const Job& job, Index first,
                                                         Mask<double> bad, Vec<double> y,
                                                         Totals& totals) {
    for (int lane = 0; lane < kLanes<double>; ++lane) {
      if (holds(bad, lane)) report(totals, job, Argument::kTarget, first + lane, y[lane]);
    }
  }
};

// Checks every label and sample weight, and finds the denominator of the mean.
inline Totals weigh_labels(const Job& job, const Schedule& schedule) {
  constexpr Index kRows = 512;
  return schedule.sum(job.samples, 0.2, kRows, [&](Index first, Index count) {
    Scratch scratch;
    const RowTargets<float> targets(scratch, kRows);
    Totals totals = kNoTotals;
    for (const Index end = first + count; first < end; first += kRows) {
      targets.read_labels(job, first, std::min(kRows, end - first), totals);
    }
    return totals;
  });
}

// Weights the losses of the rows and adds them up.
template <class T>
class RowSum {
 public:
  RowSum(const RowTargets<T>& targets, T* values) : targets_(targets), values_(values) {}

  FL_INLINE void add(Index r, Vec<T> loss) {
    const Wide<T> weighted = weight(r) * keep(Vec<T>::load(targets_.live + r) != 0, loss);
    sum_ += weighted;
    if (values_) weighted.narrow().store(values_ + r);
  }
  FL_INLINE Wide<T> weight(Index r) const { return Wide<T>::load(targets_.weights + r); }
  // What multiplies a row's gradient.
  FL_INLINE Vec<T> factor(Index r, double scale) const {
    Wide<T> w = weight(r);
    for (Vec<double>& part : w.parts) part *= scale;
    return w.narrow();
  }
  double total() const { return sum_lanes(sum_); }

 private:
  const RowTargets<T> targets_;
  T* const values_;
  Wide<T> sum_;
};

}  // namespace fusedloss
