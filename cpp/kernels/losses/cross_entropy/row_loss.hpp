// Cross-entropy as the row loops call it. `TargetOf` is Labels or Probabilities.
#pragma once

#include "kernels/loops/linear/screen.hpp"
#include "kernels/loops/rows/row_weights.hpp"
#include "kernels/loops/rows/table.hpp"
#include "kernels/losses/cross_entropy/curvature.hpp"
#include "kernels/losses/cross_entropy/logits.hpp"
#include "kernels/losses/cross_entropy/pooled_logs.hpp"
#include "kernels/losses/cross_entropy/smoothing.hpp"

namespace fusedloss {

template <class T, template <class> class TargetOf>
class CrossEntropyRows {
  using Target = TargetOf<T>;
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;

 public:
  template <class F>
  struct Stats {
    Shares<F> shares;
    typename Target::template Stats<F> target;
    UnmaskedSums<F> unmasked;  // measured only for smoothing
  };
  static constexpr double kCost = 0.13;

  CrossEntropyRows(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass),
        options_(options_of<CrossEntropyOptions>(pass.job)),
        weights_(pass.job, scratch, rows),
        target_(pass, scratch, rows),
        rows_(scratch, rows) {}

  bool overwrites() const { return !smooths() && !Target::kRereadsLogits; }
  const T* values() const { return rows_.value; }
  Totals begin(Range rows) const { return target_.begin(rows, weights_); }

  // For a loop that gathers the unmasked rows of one run into another.
  bool is_live(Index row) const { return weights_.live[row] != 0; }
  void copy_row(Index row, const CrossEntropyRows& other, Index other_row) const {
    weights_.copy_row(row, other.weights_, other_row);
    target_.copy_row(row, other.target_, other_row);
  }
  void end_copying(Index rows) const { weights_.mark_live(rows); }

  LabelledSoftmax labelled_softmax() const {
    return {.labels = target_.labels(),
            .temperature = options_.temperature,
            .softcap = options_.softcap,
            .averages = smooths(),
            .weighs_classes = !target_.is_plain()};
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T*>& stats, Totals& totals) const {
    logits().begin(tile);
    const Logits<T> x = logits().of(tile);
    find_max(tile.sweep(x.live), x.plane, stats.shares.max);
    target_.measure(tile, x, stats.shares.max, stats.target, totals);
    if (smooths()) measure_unmasked<T>(pass_.job, tile, x, stats.shares.max, stats.unmasked);
    exponentiate(tile, x, shares(tile), stats.shares);
  }

  FL_INLINE void make_additive(Stats<Vec<double>>& a, Stats<Vec<double>>& b) const {
    const auto rises = fusedloss::make_additive(a.shares, b.shares, inverse_temperature(options_));
    Target::raise(a.target, rises[0]);
    Target::raise(b.target, rises[1]);
    if (!smooths()) return;
    raise(a.unmasked, rises[0], pass_.job.classes);
    raise(b.unmasked, rises[1], pass_.job.classes);
  }

  void finish(const Stats<T*>& stats, Index rows, Totals& totals) const {
    const bool plain =
        target_.is_plain() && !smooths() && options_.z_loss == 0 && options_.focal_gamma == 0;
    if constexpr (kIsFloat<T> && Target::kMayBePlain) {
      const bool pools = plain && !pass_.job.weight.data && !pass_.job.values.data;
      if (pools) return finish_rows<Finish::kPooled>(stats, rows, totals);
    }
    if constexpr (Target::kMayBePlain) {
      if (plain) return finish_rows<Finish::kPlain>(stats, rows, totals);
    }
    finish_rows<Finish::kAny>(stats, rows, totals);
  }

  template <Lanes kWay>
  bool resumes(Tile<T, kWay>& tile) const {
    return !logits().caps() && !tile.ragged();
  }
  static const T* pivots(const Stats<T*>& stats) { return stats.shares.max; }
  template <Lanes kWay>
  void resume(Tile<T, kWay>& tile, const T* pivots, const Stats<T*>& stats) const {
    rebase<T>(tile, shares(tile), pivots, stats.shares.max, inverse_temperature(options_));
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T*>& stats, bool measured) const {
    if (!measured) {
      logits().begin(tile);
      exponentiate_again(tile, logits().of(tile), shares(tile), stats.shares.max);
    }
    if (const Plane<T> curvature = tile.curvatures[0]; curvature.data) {
      emit_curvature<T>(tile, shares(tile), weights_.live, rows_.curvature);
      logits().chain(tile, curvature);
      logits().chain(tile, curvature);
    }
    either(smooths(), [&](auto smooth) { emit_grad<smooth>(tile); });
    logits().chain(tile, tile.grads[0]);
  }

 private:
  template <class F>
  struct PerRow {
    F value, per_share, per_class;
    CurvatureCoefficients<F> curvature;
  };
  static constexpr int kShares = CappedLogits<T>::kPlanes;  // a work plane of the tile

  bool smooths() const { return options_.label_smoothing > 0; }
  CappedLogits<T> logits() const { return {options_, weights_.live}; }

  // The shares wait in the gradient's place, unless that is slow or would destroy logits that
  // may be read again.
  template <Lanes kWay>
  Plane<T> shares(Tile<T, kWay>& tile) const {
    const bool clash =
        tile.grads[0].data == tile.outputs[0].data && (pass_.job.in_place || !overwrites());
    return clash || tile.ragged() ? tile.work(kShares) : tile.grads[0];
  }

  // A plain loss is gap + log(1 + rest). Where each row counts 1 or 0, the logarithms are pooled.
  enum class Finish { kAny, kPlain, kPooled };

  template <Finish kFinish>
  void finish_rows(const Stats<T*> stats, Index rows, Totals& totals) const {
    constexpr bool kPlain = kFinish != Finish::kAny, kPools = kFinish == Finish::kPooled;
    const CrossEntropyRows self = *this;  // a copy that no store can alias
    CrossEntropyOptions options = options_;
    if (kPlain) options.label_smoothing = options.z_loss = options.focal_gamma = 0;
    const Want want = pass_.job.want;
    const double classes = pass_.job.classes, scale = pass_.grad_scale / options.temperature;
    const V cooling = inverse_temperature(options);
    const bool smooth = options.label_smoothing > 0, weighs = target_.weighs_in_finish();

    RowSum<T> sum(weights_, pass_.job.values.data ? rows_.value : nullptr);
    PooledLogs<Rows> pooled;
    Wide<Rows> total_weight = 0;
    either(want >= Want::kGrad, [&](auto differentiates) FL_ALWAYS {
      for (Index r = 0; r < rows; r += kLanes<Rows>) {
        Normaliser<Rows> softmax(stats.shares, r);
        if (kPools) softmax.log = 0;
        const auto target =
            self.target_.template sums<kPlain>(stats.target, r, softmax.max, cooling);
        const auto smoothed = [&](const T* sums)
                                  FL_ALWAYS { return smooth ? rows_at(sums, r) : 0; };
        const UnmaskedSums<V> unmasked = {smoothed(stats.unmasked.count),
                                          smoothed(stats.unmasked.mass),
                                          smoothed(stats.unmasked.mean_gap)};
        const V factor =
            kPools && !self.weights_.upstream ? V(scale) : self.weights_.grad_factor(r, scale);
        const RowTerms<Rows> terms =
            cross_entropy(softmax, target, unmasked, classes, options, factor);
        if constexpr (kPools) {
          const auto is_live = rows_at(self.weights_.live, r) != 0;
          pooled.add(keep(is_live, terms.value), keep(is_live, softmax.rest));
        } else {
          sum.add(r, terms.value);
        }
        if (weighs) total_weight += self.weights_.times(r, target.weight);
        if (!differentiates) continue;
        terms.per_share.store(self.rows_.per_share + r);
        if (smooth) terms.per_class.store(self.rows_.per_class + r);
        self.target_.keep_gradient(stats.target, r, softmax, target.mass, terms, smooth);
        if (want != Want::kCurvature) continue;
        terms.curvature.store(self.rows_.curvature.factor + r);
        softmax.inverse.store(self.rows_.curvature.inverse + r);
        (softmax.rest * softmax.inverse).store(self.rows_.curvature.not_leader + r);
      }
    });
    if constexpr (kPools) {
      totals.value += pooled.total();
    } else {
      sum.add_to(totals);
    }
    if (weighs) totals.weight += sum_lanes(total_weight);
  }

  template <bool kSmooths, Lanes kWay>
  void emit_grad(Tile<T, kWay>& tile) const {
    const Plane<T> x = logits().of(tile).plane;
    const auto class_weight = class_weights_of<T>(pass_.job, tile.window);
    const auto complete = [=](auto cell, auto grad, auto live, auto per_class) FL_ALWAYS {
      if (kSmooths) grad -= keep(cell.load(x) != -kInf, per_class * class_weight(cell));
      return keep(live != 0, grad);
    };
    target_.emit(tile, x, shares(tile), rows_.per_share, complete, weights_.live, rows_.per_class);
  }

  const Pass& pass_;
  const CrossEntropyOptions options_;
  const RowWeights<T> weights_;
  const Target target_;
  const Table<PerRow, T> rows_;
};

}  // namespace fusedloss
