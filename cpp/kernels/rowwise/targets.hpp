// The labels and weights of a run of rows: read, checked and masked.
#pragma once

#include "kernels/rowwise/sweep.hpp"
#include "kernels/scratch.hpp"
#include "kernels/weights.hpp"

namespace fusedloss {

// Each array is padded to a whole RowGroup with masked rows.
template <class T>
struct RowTargets {
  using V = Wide<RowGroup<T>>;
  static constexpr int kGroup = kLanes<RowGroup<T>>;
  double* weights;  // the sample weight, or 0 for a masked row
  double* labels;   // -1 for a masked row
  T* masses;        // the label's class weight, if there are class weights
  T* live;          // 0 for a masked row, else 1

  RowTargets(Scratch& scratch, Index rows) {
    const Index pitch = round_up(rows, kRowPadding);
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

  // Adds the rows' weights, class weights included, to the totals. Without kKeeps, that is all.
  template <bool kKeeps = true>
  void read_labels(const Job& job, Index first, Index rows, Totals& totals) const {
    const RowTargets self = *this;  // a copy that no store can alias
    const bool weighted = job.weight.data, floating = job.target.type <= Type::kFloat64;
    const bool keeps = kKeeps || job.settings->class_weights;
    const V ignored = job.settings->ignore_index, classes = static_cast<double>(job.classes);
    ignored.store(labels + round_up(rows, kGroup) - kGroup);
    read_samples(job.shape, job.target, first, rows, labels);
    if (weighted) {
      Totals checked = kNoTotals;
      read_samples(job.shape, job.weight, first, rows, weights);
      add_weights(job, weights, first, rows, checked);
      report(totals, checked.fault);
    }
    V sum = 0;
    for (Index r = 0; r < rows; r += kGroup) {
      const V y = V::load(self.labels + r), w = weighted ? V::load(self.weights + r) : 1;
      const auto counts = weighted ? (y != ignored) & (w != 0) : y != ignored;
      const V label = select(counts, y, -1),
              nearest = clamp(floating ? rint(y) : y, 0, classes - 1);
      if (any(counts & (nearest != y))) [[unlikely]] {
        report_labels(job, first, r, totals);
        r -= kGroup;
        continue;
      }
      sum += keep(counts, w);
      if (!keeps) continue;
      label.store(self.labels + r), keep(counts, w).store(self.weights + r);
      narrow<RowGroup<T>>(keep(counts, 1)).store(self.live + r);
    }
    totals.weight += job.settings->class_weights ? look_up_masses(job, rows) : sum_lanes(sum);
  }

  // Reports the bad probabilities of the rows whose sum is not finite. A negative one makes it NaN.
  template <Lanes kWay>
  void check_probabilities(const Job& job, const Window& window, Plane<T> q, const T* sums,
                           Totals& totals) const {
    using Group = Vec<RowGroup<T>>;
    for (Index group = 0; group < window.rows; group += kGroup) {
      if (!any((Group::load(live + group) != 0) & !(Group::load(sums + group) < kInf))) continue;
      for (Index r = group; r < std::min(window.rows, group + kGroup); ++r) {
        for (Index c = 0; c < window.columns && live[r] != 0; ++c) {
          const T x = *Cell<T, kWay>{r, c}.in(q);
          if (x >= 0 && x < kInf) continue;
          report(totals, job, Argument::kTarget, window.first + r, x, window.column + c);
        }
      }
    }
  }

  void mark_live(Index rows) const {
    const RowTargets self = *this;
    for (Index r = rows; r % kGroup != 0; ++r) self.weights[r] = 0;
    for (Index r = 0; r < rows; r += kGroup) {
      narrow<RowGroup<T>>(keep(V::load(self.weights + r) != 0, 1)).store(self.live + r);
    }
  }

 private:
  double look_up_masses(const Job& job, Index rows) const {
    const RowTargets self = *this;
    const double* const table = job.settings->class_weights;
    const auto mass_of = [&](Index r)
                             FL_ALWAYS { return table[std::max<Index>(self.labels[r], 0)]; };
    V sum = 0;
    for (Index r = 0; r < rows; r += kGroup) {
      V mass = 0;
      FL_UNROLL for (int i = 0; i < kRegisters<Doubles<RowGroup<T>>>; ++i) {
        FL_UNROLL for (int lane = 0; lane < V::kEach; ++lane) mass.raw[i][lane] =
            mass_of(r + i * V::kEach + lane);
      }
      narrow<RowGroup<T>>(mass).store(self.masses + r);
      sum = fma(V::load(self.weights + r), mass, sum);
    }
    return sum_lanes(sum);
  }

  // Reports the bad labels of the group at `row`, and masks the whole group.
  [[gnu::cold, gnu::noinline]] void report_labels(const Job& job, Index first, Index row,
                                                  Totals& totals) const {
    for (Index r = row; r < row + kGroup; ++r) {
      const double y = std::exchange(labels[r], job.settings->ignore_index);
      const bool masked = y == labels[r] || (job.weight.data && weights[r] == 0);
      if (!masked && !(y >= 0 && y < job.classes && y == std::rint(y)))
        report(totals, job, Argument::kTarget, first + r, y);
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
      targets.read_labels<false>(job, first, std::min(kRows, end - first), totals);
    }
    return totals;
  });
}

// Weights the losses of the rows and adds them up.
template <class T>
class RowSum {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;

 public:
  RowSum(const RowTargets<T>& targets, T* values) : targets_(targets), values_(values) {}

  FL_INLINE void add(Index r, V loss) {
    const Wide<Rows> weighted = weight(r) * widen(keep(V::load(targets_.live + r) != 0, loss));
    sum_ += weighted;
    if (values_) narrow<Rows>(weighted).store(values_ + r);
  }
  FL_INLINE Wide<Rows> weight(Index r) const { return Wide<Rows>::load(targets_.weights + r); }
  // What multiplies a row's gradient.
  FL_INLINE V factor(Index r, double scale) const { return narrow<Rows>(weight(r) * scale); }
  double total() const { return sum_lanes(sum_); }

 private:
  const RowTargets<T> targets_;
  T* const values_;
  Wide<Rows> sum_ = 0;
};

}  // namespace fusedloss
