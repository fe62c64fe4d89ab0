// A target that is a row of probabilities, which need not sum to 1.
#pragma once

#include "kernels/loops/rows/row_weights.hpp"
#include "kernels/loops/rows/rows.hpp"
#include "kernels/losses/cross_entropy.hpp"
#include "kernels/losses/cross_entropy/class_weights.hpp"
#include "kernels/memory/underflow.hpp"

namespace fusedloss {

constexpr Operand kProbabilitiesOperand = {
    .name = "probabilities",
    .role = Role::kTarget,
    .core = "K",
    .content = Content::kProbabilities,
    .support = {
        .rule = "be finite and not negative", .low = 0, .high_open = true, .allows_nan = false}};

// A term of a row's total. A negative probability makes it NaN, so that one test finds every fault.
template <class T>
FL_INLINE Vec<T> checked_probability(Vec<T> q) {
  return select(q >= 0, q, kNaN);
}

// Reports the bad probabilities of the rows whose total is not finite.
template <class T, Lanes kWay>
void check_probabilities(const Job& job, const Window& window, Plane<T> q, const T* live,
                         const T* row_totals, Totals& totals) {
  constexpr Index kGroup = kLanes<RowGroup<T>>;
  for (Index group = 0; group < window.rows; group += kGroup) {
    if (!any((rows_at(live, group) != 0) & !(rows_at(row_totals, group) < kInf))) continue;
    for (Index r = group; r < std::min(window.rows, group + kGroup); ++r) {
      for (Index c = 0; c < window.columns && live[r] != 0; ++c) {
        const T x = *Cell<T, kWay>{r, c}.in(q);
        if (x >= 0 && x < kInf) continue;
        report(totals, job, Argument::kTarget, window.first + r, x, window.column + c);
      }
    }
  }
}

// What a row counts in a mean: the mean of the class weights under q, or their plain mean if q is
// 0. In float it is NaN for a row so small that its sums may have been flushed.
template <class T>
FL_INLINE Vec<T> row_weight(const Job& job, Vec<T> mass, Vec<T> total) {
  const ClassWeights& weights = job.settings->class_weights;
  if (!weights.as_double) return 1;
  const Vec<T> mean = mass / total;
  if constexpr (kIsFloat<T>) return select(total < 1e-15, kNaN, mean);
  return select(mean < kInf, mean, weights.mean);
}

// Reads the sample weights. With class weights, the total weight has to wait for the rows.
template <class T>
Totals begin_probabilities(const Pass& pass, Range rows, const RowWeights<T>& weights) {
  Totals totals = weights.read(pass, rows);
  if (pass.job.settings->class_weights.as_double) totals.weight = 0;
  return totals;
}

template <class T>
class Probabilities {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;

 public:
  template <class F>
  struct Stats {
    F top_mass, low_mass;  // of c q, at the maximum and below it
    F gap_sum, total;
  };
  static constexpr bool kRereadsLogits = true, kMayBePlain = false;

  Probabilities(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass), rows_(scratch, rows) {}

  Totals begin(Range rows, const RowWeights<T>& weights) const {
    return begin_probabilities(pass_, rows, weights);
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Logits<T>& logits, const T* maxima,
               const Stats<T*>& stats, Totals& totals) const {
    const Plane<T> x = logits.plane, q = tile.target;
    const T factor = logits.inverse_temperature;
    const auto class_weight = class_weights_of<T>(pass_.job, tile.window);
    const auto body = [=](auto cell, auto max) FL_ALWAYS {
      const auto logit = cell.load(x, -kInf), probability = cell.load(q);
      const auto mass = class_weight(cell) * probability;
      return std::array{keep(logit == max, mass), keep(logit != max, mass),
                        times_or_zero(mass, (max - logit) * factor),
                        checked_probability(probability)};
    };
    tile.sweep(logits.live)
        .template fold<Sum, 4>({stats.top_mass, stats.low_mass, stats.gap_sum, stats.total}, body,
                               maxima);
    check_probabilities<T, kWay>(pass_.job, tile.window, q, logits.live, stats.total, totals);
    const Job& job = pass_.job;
    const bool narrowed = kIsFloat<T> && job.target.type == Type::kFloat64;
    if (narrowed && underflows_in_float(job.shape, job.target, tile.window)) totals.value = kNaN;
  }

  static FL_INLINE void raise(Stats<Vec<double>>& part, const Rise& rise) {
    part.gap_sum += times_or_zero(part.top_mass + part.low_mass, rise.height);
    part.low_mass += keep(!rise.none, part.top_mass);
    part.top_mass = keep(rise.none, part.top_mass);
  }

  static constexpr bool is_plain() { return false; }
  bool weighs_in_finish() const { return pass_.job.settings->class_weights.as_double; }

  template <bool>
  FL_INLINE TargetSums<Rows> sums(const Stats<T*>& stats, Index r, V, V) const {
    const V total = rows_at(stats.total, r);
    const V mass = rows_at(stats.top_mass, r) + rows_at(stats.low_mass, r);
    // With an extreme option, a larger row could overflow its float coefficients but not its value.
    const V gap_sum = rows_at(stats.gap_sum, r);
    return {.total = total,
            .mass = mass,
            .gap_sum = kIsFloat<T> ? select(total > 1e15, kNaN, gap_sum) : gap_sum,
            .weight = row_weight(pass_.job, mass, total)};
  }

  FL_INLINE void keep_gradient(const Stats<T*>& stats, Index r, const Normaliser<Rows>& softmax, V,
                               const RowTerms<Rows>& terms, bool) const {
    terms.per_target.store(rows_.per_target + r);
    select(softmax.rest < 0.5, softmax.max, kNaN).store(rows_.leader + r);
    fma(terms.per_target, rows_at(stats.low_mass, r), terms.at_leader).store(rows_.at_leader + r);
  }

  // Writes complete(cell, the first two terms of the gradient, per_row...).
  template <Lanes kWay, class Complete, class... Row>
  void emit(Tile<T, kWay>& tile, Plane<T> logits, Plane<T> shares, const T* per_share,
            const Complete complete, const Row*... per_row) const {
    const Plane<T> q = tile.target, grad = tile.grads[0];
    const auto class_weight = class_weights_of<T>(pass_.job, tile.window);
    const auto body = [=](auto cell, auto own_per_share, auto per_target, auto leader,
                          auto at_leader, auto... own) FL_ALWAYS {
      const auto usual =
          fma(-per_target, class_weight(cell) * cell.load(q), cell.load(shares) * own_per_share);
      cell.store(grad,
                 complete(cell, select(cell.load(logits) == leader, at_leader, usual), own...));
    };
    tile.sweep().each(body, per_share, rows_.per_target, rows_.leader, rows_.at_leader, per_row...);
  }

 private:
  template <class F>
  struct PerRow {
    F per_target;
    F leader;  // the maximum, if that has most of the probability, and otherwise NaN
    F at_leader;
  };

  const Pass& pass_;
  const Table<PerRow, T> rows_;
};

// A row loss whose one output is the target. It checks the probabilities and weighs the rows.
template <class T>
class ProbabilityWeights {
 public:
  template <class F>
  struct Stats {
    F mass, total;
  };
  static constexpr double kCost = 0.05;

  ProbabilityWeights(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass),
        weights_(pass.job, scratch, rows),
        values_(scratch.take<T>(round_up(rows, kRowPadding))) {}

  bool overwrites() const { return true; }
  const T* values() const { return values_; }
  void make_additive(Stats<Vec<double>>&, Stats<Vec<double>>&) const {}
  Totals begin(Range rows) const { return begin_probabilities(pass_, rows, weights_); }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T*>& stats, Totals& totals) const {
    const Plane<T> q = tile.outputs[0];
    const auto class_weight = class_weights_of<T>(pass_.job, tile.window);
    const auto body = [=](auto cell) FL_ALWAYS {
      return std::array{class_weight(cell) * cell.load(q), checked_probability(cell.load(q))};
    };
    tile.sweep(weights_.live).template fold<Sum, 2>({stats.mass, stats.total}, body);
    check_probabilities<T, kWay>(pass_.job, tile.window, q, weights_.live, stats.total, totals);
  }

  void finish(const Stats<T*>& stats, Index rows, Totals& totals) const {
    if (!pass_.job.settings->class_weights.as_double) return;
    RowSum<T> overflow(weights_, nullptr);  // the loop redoes in double what is not finite
    for (Index r = 0; r < rows; r += kLanes<RowGroup<T>>) {
      const auto mass = rows_at(stats.mass, r), total = rows_at(stats.total, r);
      const auto counted = weights_.times(r, row_weight(pass_.job, mass, total));
      narrow<RowGroup<T>>(counted).store(values_ + r);
      totals.weight += sum_lanes(counted);
      overflow.add(r, mass + total);
    }
    overflow.add_to(totals);
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>&, const Stats<T*>&, bool) const {}

 private:
  const Pass& pass_;
  const RowWeights<T> weights_;
  T* const values_;
};

// The first pass. It reads the target only if the denominator depends on it, or if a fault found
// later would have cost the caller's logits.
inline Totals weigh_probabilities(const Pass& pass) {
  const bool wanted = pass.job.divides_by_weight || lists_weights(pass.job);
  const bool needed = wanted && pass.job.settings->class_weights.as_double;
  if (!needed && !pass.job.in_place) return weigh_all(pass);
  Job job = pass.job;
  job.want = Want::kValue;
  job.outputs[0] = job.target;
  job.target.data = nullptr;
  if (!lists_weights(pass.job)) job.values.data = nullptr;
  Totals totals = evaluate_rows<ProbabilityWeights>(pass.for_job(job));
  totals.value = totals.huge_value = 0;
  return totals;
}

}  // namespace fusedloss
