// What a row of logits says about its label, in the terms of shares.hpp. With L = log(1 + rest),
//   log_prob = -(the label's gap) - L,   entropy = (the mean gap) + L,   mode_log_prob = -L.
// For upstream gradients a, b and c of log_prob, entropy and logsumexp, a class's gradient is
//   p (c - a + b (gap - the mean gap)),  and a more at the label.
#pragma once

#include "kernels/loops/linear/screen.hpp"
#include "kernels/loops/rows/results.hpp"
#include "kernels/losses/cross_entropy/labels.hpp"
#include "kernels/losses/cross_entropy/logits.hpp"
#include "kernels/losses/leader.hpp"

namespace fusedloss {

template <class T>
class ClassStatistics {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;
  enum { kLogProb, kEntropy, kLogSumExp, kMode, kModeLogProb, kRank, kCount };

 public:
  static constexpr Statistic kStatistics[kCount] = {{.name = "log_prob", .has_grad = true},
                                                    {.name = "entropy", .has_grad = true},
                                                    {.name = "logsumexp", .has_grad = true},
                                                    {.name = "mode", .is_whole = true},
                                                    {.name = "mode_log_prob"},
                                                    {.name = "rank", .is_whole = true}};
  template <class F>
  struct Stats {
    Shares<F> shares;
    typename Labels<T>::template Stats<F> label;
    F gap_sum;  // of share gap
    F rank;
    Leader<F> mode;  // before the cap, which rounds high logits to one value
  };
  static constexpr double kCost = 0.15;

  ClassStatistics(const Pass& pass, Scratch& scratch, Index rows)
      : job_(pass.job),
        weights_(job_, scratch, rows),
        logits_{options_of<CrossEntropyOptions>(job_), weights_.live},
        labels_(pass, scratch, rows),
        rows_(scratch, rows) {
    rows_.clear();
  }

  bool overwrites() const { return true; }
  const T* values() const { return statistic(kLogProb); }
  const T* statistic(int number) const { return rows_.results[number]; }

  Totals begin(Range rows) const {
    for (const int i : {kEntropy, kLogSumExp}) {
      if (job_.want < Want::kGrad || !has_statistic(job_, i)) continue;
      read_samples(job_.shape, job_.statistics[i], rows.first, rows.count, rows_.upstream[i]);
    }
    return labels_.begin(rows, weights_);
  }

  bool ranks() const { return has_statistic(job_, kRank); }
  const double* labels() const { return labels_.labels(); }
  T* label_logits() const { return rows_.label_logit; }

  bool is_live(Index row) const { return weights_.live[row] != 0; }
  void copy_row(Index row, const ClassStatistics& other, Index other_row) const {
    weights_.copy_row(row, other.weights_, other_row);
    labels_.copy_row(row, other.labels_, other_row);
    for (const int i : {kEntropy, kLogSumExp})
      rows_.upstream[i][row] = other.rows_.upstream[i][other_row];
  }
  void end_copying(Index rows) const { weights_.mark_live(rows); }

  LabelledSoftmax labelled_softmax() const {
    return {.labels = labels(),
            .temperature = logits_.options.temperature,
            .softcap = logits_.options.softcap,
            .orders = ranks() || has_statistic(job_, kMode),
            .weighs_gaps = has_statistic(job_, kEntropy)};
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T*>& stats, Totals& totals) const {
    const bool wants_mode = has_statistic(job_, kMode);
    const bool wants_shares = job_.values.data || job_.want >= Want::kGrad ||
                              has_statistic(job_, kEntropy) || has_statistic(job_, kLogSumExp) ||
                              has_statistic(job_, kModeLogProb);
    // A whole row has its label's logit. Any other tile may be one of several at once.
    T* label_logits = rows_.label_logit;
    if (ranks() && tile.window.columns == job_.classes)
      pick(tile, tile.outputs[0], labels(), label_logits);

    bool has_mode = false;
    if (wants_shares) {
      logits_.begin(tile);
      const Logits<T> x = logits_.of(tile);
      find_max(tile.sweep(x.live), x.plane, stats.shares.max);
      labels_.measure(tile, x, stats.shares.max, stats.label, totals);
      if (has_statistic(job_, kEntropy) || ranks() || wants_mode) {
        sum_everything(tile, x, stats);
        has_mode = wants_mode && !logits_.caps() && take_lone_leaders(tile.window, stats);
      } else {
        exponentiate(tile, x, {}, stats.shares);
      }
    } else if (ranks()) {
      const Plane<T> raw = tile.outputs[0];
      const auto is_above = [=](auto cell, auto label) FL_ALWAYS {
        return std::array{keep(!(cell.load(raw, -kInf) <= label), 1)};
      };
      tile.sweep(weights_.live).template fold<Sum, 1>({stats.rank}, is_above, label_logits);
    }
    if (wants_mode && !has_mode) find_leader(tile, weights_.live, tile.outputs[0], stats.mode);
  }

  FL_INLINE void make_additive(Stats<Vec<double>>& a, Stats<Vec<double>>& b) const {
    const auto rises =
        fusedloss::make_additive(a.shares, b.shares, inverse_temperature(logits_.options));
    const auto raise = [](Stats<Vec<double>>& part, const Rise& rise) FL_ALWAYS {
      part.gap_sum = fma(part.gap_sum, rise.factor, times_or_zero(part.shares.sum, rise.height));
    };
    raise(a, rises[0]);
    raise(b, rises[1]);
    fusedloss::make_additive(a.mode, b.mode);
  }

  void finish(const Stats<T*>& stats, Index rows, Totals& totals) const {
    const V cooling = inverse_temperature(logits_.options);
    RowSum<T> overflow(weights_, nullptr);  // the loop redoes in double what is not finite
    for (Index r = 0; r < rows; r += kLanes<Rows>) {
      const Normaliser<Rows> softmax(stats.shares, r);
      const V log = softmax.log + softmax.undefined;
      const V gap = (softmax.max - rows_at(stats.label.logit, r)) * cooling;
      const V mean_gap = rows_at(stats.gap_sum, r) * softmax.inverse;
      const V log_sum_exp = select(softmax.empty, -kInf, fma(softmax.max, cooling, softmax.log));
      const auto is_live = rows_at(weights_.live, r) != 0;
      const auto store = [&](int number, V x) FL_ALWAYS {
        select(is_live, x, kStatistics[number].is_whole ? -1 : 0).store(rows_.results[number] + r);
      };
      store(kLogProb, 0 - (gap + log));
      store(kEntropy, mean_gap + log);
      store(kLogSumExp, log_sum_exp);
      store(kMode, rows_at(stats.mode.column, r));
      store(kModeLogProb, select(softmax.empty, -kInf, 0 - log));
      // A NaN counts as likelier, so a label whose own logit is one has counted every lane.
      store(kRank, min(rows_at(stats.rank, r), job_.classes - 1.0));
      overflow.add(r, gap + log + fma(softmax.max, cooling, mean_gap));
      if (job_.want >= Want::kGrad) keep_gradient(r, softmax, gap, mean_gap);
    }
    overflow.add_to(totals);
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T*>& stats, bool measured) const {
    if (!measured) logits_.begin(tile);
    const Logits<T> x = logits_.of(tile);
    const T cooling = x.inverse_temperature;
    const auto body = [=](auto cell, auto max, auto per_share, auto per_gap, auto live) FL_ALWAYS {
      const auto gap = (max - cell.load(x.plane, -kInf)) * cooling,
                 share = exp_nonpositive<true>(-gap);
      return keep(live != 0, times_or_zero(share, fma(per_gap, gap, per_share)));
    };
    fill_with_labels(tile, tile.grads[0], labels(), rows_.zero, rows_.at_label, body,
                     stats.shares.max, rows_.per_share, rows_.per_gap, weights_.live);
    logits_.chain(tile, tile.grads[0]);
  }

 private:
  template <class F>
  struct PerRow {
    F results[kCount], upstream[kMode];
    F label_logit;  // before the cap
    F per_share, per_gap, at_label, zero;
  };

  // One sweep for all that depends on the maximum. It adds up the columns that hold that.
  template <Lanes kWay>
  void sum_everything(Tile<T, kWay>& tile, const Logits<T>& logits, const Stats<T*>& stats) const {
    const Plane<T> raw = tile.outputs[0], plane = logits.plane;
    const Ahead next = tile.next_input;
    const T cooling = logits.inverse_temperature;
    const auto body = [=](auto cell, auto top, auto label) FL_ALWAYS {
      cell.prefetch(next);
      const auto x = cell.load(plane, -kInf);
      const auto minus_gap = max((x - top) * cooling, kLeastExponent<T>);
      const auto share = exp_nonpositive<true>(minus_gap);
      return std::array{share, keep(x != top, share), share * -minus_gap,
                        keep(!(cell.load(raw, -kInf) <= label), 1),
                        keep(x == top, cell.column_number())};
    };
    tile.sweep(logits.live)
        .template fold<Sum, 5>(
            {stats.shares.sum, stats.shares.low_sum, stats.gap_sum, stats.rank, stats.mode.column},
            body, stats.shares.max, rows_.label_logit);
  }

  // That sum is the mode where one class leads. False if a row has a tie, a NaN or no class.
  bool take_lone_leaders(const Window& window, const Stats<T*>& stats) const {
    for (Index r = 0; r < window.rows; r += kLanes<Rows>) {
      const V leaders = rows_at(stats.shares.sum, r) - rows_at(stats.shares.low_sum, r);
      if (any((rows_at(weights_.live, r) != 0) & !(abs(leaders - 1) < 0.25))) return false;
      rows_at(stats.shares.max, r).store(stats.mode.logit + r);
      (rows_at(stats.mode.column, r) + window.column).store(stats.mode.column + r);
    }
    return true;
  }

  // At a label that leads, 1 - p is written as rest / (1 + rest), which does not cancel.
  FL_INLINE void keep_gradient(Index r, const Normaliser<Rows>& softmax, V gap, V mean_gap) const {
    const double cooling = 1 / logits_.options.temperature;
    const V a = weights_.grad_factor(r, cooling);
    const V b = rows_at(rows_.upstream[kEntropy], r) * cooling;
    const V c = rows_at(rows_.upstream[kLogSumExp], r) * cooling;
    const V p = exp_nonpositive(-gap) * softmax.inverse;
    const V others = select(gap == 0, softmax.rest * softmax.inverse, 1 - p);
    ((c - a - b * mean_gap) * softmax.inverse).store(rows_.per_share + r);
    (b * softmax.inverse).store(rows_.per_gap + r);
    fma(a, others, times_or_zero(p, fma(b, gap - mean_gap, c))).store(rows_.at_label + r);
  }

  const Job& job_;
  const RowWeights<T> weights_;
  const CappedLogits<T> logits_;
  const Labels<T> labels_;
  const Table<PerRow, T> rows_;
};

}  // namespace fusedloss
