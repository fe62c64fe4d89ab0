// A target that is one class for each row.
#pragma once

#include "kernels/loops/rows/row_weights.hpp"
#include "kernels/loops/rows/table.hpp"
#include "kernels/losses/cross_entropy.hpp"
#include "kernels/losses/cross_entropy/label_cells.hpp"

namespace fusedloss {

constexpr Operand kLabelsOperand = {
    .name = "class indices",
    .role = Role::kTarget,
    .content = Content::kClass,
    .support = {.rule = "be a class index from 0 to {last} or ignore_index",
                .low = 0,
                .high_open = true,
                .allows_nan = false}};

template <class T>
class Labels {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;
  using Doubles = Wide<Rows>;
  static constexpr int kGroup = kLanes<Rows>;

 public:
  template <class F>
  struct Stats {
    F logit;  // the label's, or 0 in a part of the row that does not hold it
  };
  static constexpr bool kRereadsLogits = false, kMayBePlain = true;

  Labels(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass),
        labels_(scratch.take<double>(round_up(rows, kRowPadding))),
        rows_(scratch, rows) {}

  // Reads and checks the labels and the weights, and masks the ignored rows. Without kKeeps, only
  // the totals are wanted.
  template <bool kKeeps = true>
  Totals begin(Range rows, const RowWeights<T> weights) const {
    const Job& job = pass_.job;
    double* const labels = labels_;
    const bool weighted = job.weight.data || pass_.weight_scale != 1;
    const bool floating = job.target.type <= Type::kFloat64;
    const bool keeps = kKeeps || class_weights();
    const Doubles ignored = ignore_index(), last = static_cast<double>(job.classes - 1);
    Totals totals = weighted ? read_weights(pass_, rows, weights.weights) : kNoTotals;
    if (kKeeps) weights.read_upstream(job, rows);
    ignored.store(labels + round_up(rows.count, kGroup) - kGroup);
    read_samples(job.shape, job.target, rows.first, rows.count, labels);

    Doubles sum = 0;
    const Index usual = weighted || floating ? 0 : take_usual(rows.count, keeps, weights);
    for (Index r = usual; r < rows.count; r += kGroup) {
      const Doubles y = Doubles::load(labels + r), w = weighted ? weights.at(r) : 1;
      const auto counts = weighted ? (y != ignored) & (w != 0) : y != ignored;
      if (any(counts & (clamp(floating ? rint(y) : y, 0, last) != y))) [[unlikely]] {
        report_group(rows.first, r, weighted ? weights.weights : nullptr, totals);
        r -= kGroup;  // once more, now that it is masked
        continue;
      }
      sum += keep(counts, w);
      if (!keeps) continue;
      select(counts, y, -1).store(labels + r);
      keep(counts, w).store(weights.weights + r);
      narrow<Rows>(keep(counts, 1)).store(weights.live + r);
    }
    totals.weight = class_weights() ? look_up_masses(rows.count, weights) : usual + sum_lanes(sum);
    return totals;
  }

  // Writes what each row counts in a mean to the job's values.
  Totals list_weights(Range rows, const RowWeights<T>& weights) const {
    const Totals totals = begin(rows, weights);
    for (Index r = 0; class_weights() && r < rows.count; ++r) {
      weights.weights[r] *= class_weights()[std::max<Index>(labels_[r], 0)];
    }
    write_samples(pass_.job.shape, pass_.job.values, rows.first, rows.count, weights.weights);
    return totals;
  }

  const double* labels() const { return labels_; }

  void copy_row(Index row, const Labels& other, Index other_row) const {
    labels_[row] = other.labels_[other_row];
    rows_.mass[row] = other.rows_.mass[other_row];
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Logits<T>& logits, const T*, const Stats<T*>& stats,
               Totals&) const {
    pick(tile, logits.plane, labels_, stats.logit);
  }

  static FL_INLINE void raise(Stats<Vec<double>>&, const Rise&) {}

  // Whether each row counts 1, and has a mass of 1.
  bool is_plain() const { return !class_weights(); }
  static constexpr bool weighs_in_finish() { return false; }

  template <bool kPlain>
  FL_INLINE TargetSums<Rows> sums(const Stats<T*>& stats, Index r, V max,
                                  V inverse_temperature) const {
    const V gap = (max - rows_at(stats.logit, r)) * inverse_temperature;
    if (kPlain || !class_weights()) {
      return {.total = 1, .mass = 1, .gap_sum = gap, .weight = 1, .label_gap = gap};
    }
    const V mass = rows_at(rows_.mass, r);
    return {.total = 1,
            .mass = mass,
            .gap_sum = times_or_zero(mass, gap),
            .weight = mass,
            .label_gap = gap};
  }

  // Below the maximum, the label's gradient is the others' less its target. At it, it is replaced.
  FL_INLINE void keep_gradient(const Stats<T*>& stats, Index r, const Normaliser<Rows>& softmax,
                               V mass, const RowTerms<Rows>& terms, bool smooths) const {
    const auto below = rows_at(stats.logit, r) != softmax.max;
    const V leading = smooths ? terms.at_leader - terms.per_class * mass : terms.at_leader;
    keep(below, 1).store(rows_.factor + r);
    select(below, -terms.at_label, leading).store(rows_.term + r);
  }

  // Writes complete(cell, the first two terms of the gradient, per_row...).
  template <Lanes kWay, class Complete, class... Row>
  void emit(Tile<T, kWay>& tile, Plane<T>, Plane<T> shares, const T* per_share,
            const Complete complete, const Row*... per_row) const {
    const auto body = [=](auto cell, auto own_per_share, auto... own) FL_ALWAYS {
      return complete(cell, cell.load(shares) * own_per_share, own...);
    };
    fill_with_labels(tile, tile.grads[0], labels_, rows_.factor, rows_.term, body, per_share,
                     per_row...);
  }

 private:
  template <class F>
  struct PerRow {
    F mass;          // the label's class weight
    F factor, term;  // the label's gradient is that of another class times one, plus the other
  };

  const double* class_weights() const { return pass_.job.settings->class_weights.as_double; }
  double ignore_index() const { return options_of<CrossEntropyOptions>(pass_.job).ignore_index; }

  // If every label of the whole groups is a class that counts, gives those rows a weight of 1 and
  // returns their number. Otherwise 0.
  FL_INLINE Index take_usual(Index rows, bool keeps, const RowWeights<T> weights) const {
    const Index whole = rows / kGroup * kGroup;
    const double ignored = ignore_index(), last = pass_.job.classes - 1;
    if (ignored >= 0 && ignored <= last) return 0;
    Doubles least = 0, most = 0;
    for (Index r = 0; r < whole; r += kGroup) {
      least = min(least, Doubles::load(labels_ + r));
      most = max(most, Doubles::load(labels_ + r));
    }
    if (any((least < 0) | (most > last))) return 0;
    for (Index r = 0; keeps && r < whole; r += kGroup) {
      Doubles(1).store(weights.weights + r);
      V(1).store(weights.live + r);
    }
    return whole;
  }

  // Returns the total weight.
  double look_up_masses(Index rows, const RowWeights<T> weights) const {
    const double *const table = class_weights(), *const labels = labels_;
    T* const masses = rows_.mass;
    Doubles sum = 0;
    for (Index r = 0; r < rows; r += kGroup) {
      const Doubles mass = Doubles::from_lanes(
          [&](int lane) FL_ALWAYS { return table[std::max<Index>(labels[r + lane], 0)]; });
      narrow<Rows>(mass).store(masses + r);
      sum = fma(weights.at(r), mass, sum);
    }
    return sum_lanes(sum);
  }

  // Reports the bad labels of the group at `row`, and masks the whole group.
  [[gnu::cold, gnu::noinline]] void report_group(Index first, Index row, const double* weights,
                                                 Totals& totals) const {
    for (Index r = row; r < row + kGroup; ++r) {
      const double y = std::exchange(labels_[r], ignore_index());
      const bool masked = y == ignore_index() || (weights && weights[r] == 0);
      if (masked || (y >= 0 && y < pass_.job.classes && y == std::rint(y))) continue;
      report(totals, pass_.job, Argument::kTarget, first + r, y);
    }
  }

  const Pass& pass_;
  double* const labels_;  // -1 for a masked row
  const Table<PerRow, T> rows_;
};

// The first pass: checks every label and sample weight, and finds the denominator of the mean.
inline Totals weigh_labels(const Pass& pass) {
  constexpr Index kRows = 512;
  const Job& job = pass.job;
  const bool needed =
      job.divides_by_weight || job.weight.data || job.in_place || lists_weights(job);
  if (!needed) return kNoTotals;
  const auto weigh_chunk = [&](Range chunk, const Schedule& own) {
    Scratch scratch(own.shelf());
    const RowWeights<float> weights(job, scratch, kRows);
    const Labels<float> labels(pass, scratch, kRows);
    Tally tally;
    for (Index first = chunk.first; first < chunk.end(); first += kRows) {
      const Range rows = {first, std::min(kRows, chunk.end() - first)};
      tally.add(lists_weights(job) ? labels.list_weights(rows, weights)
                                   : labels.begin<false>(rows, weights));
    }
    return tally.totals();
  };
  return pass.schedule.sum(usual_chunking({0, job.samples}, 0.2, kRows), weigh_chunk);
}

}  // namespace fusedloss
