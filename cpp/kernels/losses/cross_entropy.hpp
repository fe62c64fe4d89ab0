// Softmax cross-entropy for a target row t, in the terms of stats.hpp:
//   nll = sum(t gap) + sum(t) log(1 + rest),    grad = share sum(t) / (1 + rest) - t.
// No term of the value is negative. At the maximum the gradient would cancel, so there it is
// (the rest of t) - sum(t) rest / (1 + rest). Smoothing adds a second, uniform target.
#pragma once

#include "kernels/losses/softcap.hpp"
#include "kernels/rowwise/labelled.hpp"
#include "kernels/rowwise/shares.hpp"
#include "kernels/rowwise/targets.hpp"

namespace fusedloss {

template <class T>
class CrossEntropy {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;

 public:
  static constexpr bool kSplits = true;
  static constexpr double kCost = 0.13;
  RowTargets<T> targets;
  T* values;

  CrossEntropy(const Job& job, double scale, Scratch& scratch, Index rows)
      : targets(scratch, rows),
        job_(job),
        scale_(scale),
        smoothing_(job.settings->options[0]),
        temperature_(job.settings->options[1]),
        cap_(job.settings->options[2]),
        z_loss_(job.settings->options[3]) {
    const Index pitch = round_up(rows, kRowPadding);
    T* next = scratch.take<T>(10 * pitch);
    for (T** array : {&values, &per_share_, &per_mass_, &per_class_, &times_, &plus_, &leader_,
                      &fisher_, &inverse_, &top_rest_}) {
      *array = std::exchange(next, next + pitch);
    }
    if constexpr (kIsFloat<T>) {
      class_weights_ = job.settings->class_weights_as_float;
    } else {
      class_weights_ = job.settings->class_weights;
    }
  }

  bool overwrites() const { return smoothing_ == 0 && !job_.probabilities; }
  // Capped logits have already been divided by the temperature.
  double inverse_temperature() const { return cap_ > 0 ? 1 : 1 / temperature_; }

  void begin(Index first, Index rows, Totals& totals) {
    if (!job_.probabilities) return targets.read_labels(job_, first, rows, totals);
    Totals sample_weights = kNoTotals;
    targets.read_weights(job_, first, rows, class_weights_ ? sample_weights : totals);
    report(totals, sample_weights.fault);
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T>& stats, Totals& totals) const {
    cap(tile);
    const Plane<T> x = logits(tile);
    find_max(tile.sweep(targets.live), x, stats);
    if (job_.probabilities) {
      measure_probabilities(tile, stats, totals);
    } else {
      pick(tile, x, targets.labels, stats[kPicked]);
    }
    if (smoothing_ > 0) measure_uniform(tile, stats);
    exponentiate<T>(tile, targets.live, x, stats[kMax], inverse_temperature(), shares(tile), stats);
  }

  void finish(const Stats<T>& stats, Index rows, Totals& totals) {
    const bool plain = !job_.probabilities && !class_weights_ && smoothing_ == 0 && z_loss_ == 0;
    either(plain, [&](auto is_plain) { finish_rows<is_plain>(stats, rows, totals); });
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T>& stats, bool measured) const {
    if (!measured) {
      cap(tile);
      exponentiate_again<T>(tile, targets.live, logits(tile), stats[kMax], inverse_temperature(),
                            shares(tile));
    }
    if (tile.curvatures[0].data) emit_curvature(tile);
    either(smoothing_ > 0, [&](auto smooths) { emit_grad<smooths>(tile); });
    if (cap_ > 0) times_slopes(tile, tile.grads[0], tile.work(kSlopes));
  }

 private:
  enum { kCapped, kSlopes, kShares };

  template <Lanes kWay>
  Plane<T> logits(Tile<T, kWay>& tile) const {
    return cap_ > 0 ? tile.work(kCapped) : tile.outputs[0];
  }

  // The shares wait in the gradient's place, unless that is slow or would destroy logits that
  // are read again.
  template <Lanes kWay>
  Plane<T> shares(Tile<T, kWay>& tile) const {
    const bool clash = !overwrites() && tile.grads[0].data == logits(tile).data;
    return clash || tile.ragged() ? tile.work(kShares) : tile.grads[0];
  }

  // A function from a cell to its class weights.
  auto class_weight(const Window& window) const {
    const T* weights = class_weights_ ? class_weights_ + window.column : nullptr;
    return [=](auto cell) FL_ALWAYS { return weights ? cell.of_column(weights) : 1; };
  }

  template <Lanes kWay>
  void cap(Tile<T, kWay>& tile) const {
    if (cap_ > 0) soft_cap(tile, cap_, temperature_, tile.work(kCapped), tile.work(kSlopes));
  }

  template <Lanes kWay>
  void measure_probabilities(Tile<T, kWay>& tile, const Stats<T>& stats, Totals& totals) const {
    const Plane<T> x = logits(tile), q = tile.target;
    const Window window = tile.window;
    const T factor = inverse_temperature();
    const auto body = [=, weight = class_weight(window)](auto cell, auto max) FL_ALWAYS {
      const auto logit = cell.load(x, -kInf), probability = cell.load(q),
                 mass = weight(cell) * probability;
      return std::array{keep(logit == max, mass), keep(logit != max, mass),
                        times_or_zero(mass, (max - logit) * factor),
                        select(probability >= 0, probability, kNaN)};
    };
    tile.sweep(targets.live)
        .template fold<Sum, 4>(
            {stats[kTopMass], stats[kLowMass], stats[kGapSum], stats[kTargetSum]}, body,
            stats[kMax]);
    targets.template check_probabilities<kWay>(job_, window, q, stats[kTargetSum], totals);
  }

  template <Lanes kWay>
  void measure_uniform(Tile<T, kWay>& tile, const Stats<T>& stats) const {
    const Plane<T> x = logits(tile);
    const T factor = inverse_temperature() / job_.classes;
    const auto body = [=, weight = class_weight(tile.window)](auto cell, auto max) FL_ALWAYS {
      const auto logit = cell.load(x, -kInf), mass = weight(cell);
      const auto open = logit != -kInf;
      return std::array{keep(open, mass), keep(open, (max - logit) * factor * mass), keep(open, 1)};
    };
    tile.sweep(targets.live)
        .template fold<Sum, 3>({stats[kSmoothMass], stats[kSmoothGapSum], stats[kUnmasked]}, body,
                               stats[kMax]);
  }

  template <bool kPlain>
  void finish_rows(const Stats<T> stats, Index rows, Totals& totals) const {
    const CrossEntropy self = *this;  // a copy that no store can alias
    const bool dense = !kPlain && job_.probabilities, weighted = !kPlain && class_weights_;
    const Want want = job_.want;
    const V cooling = inverse_temperature(), kept = kPlain ? 1 : 1 - smoothing_;
    const double scale = scale_ / temperature_;
    RowSum<T> sum(targets, job_.values.data ? values : nullptr);
    Wide<Rows> total_weight = 0;
    for (Index r = 0; r < rows; r += kLanes<Rows>) {
      const Normaliser<T> n(stats, r);
      const V max = stats.at(kMax, r), picked = stats.at(kPicked, r);
      const V own_mass = dense      ? stats.at(kTopMass, r) + stats.at(kLowMass, r)
                         : weighted ? V::load(self.targets.masses + r)
                                    : 1;
      const V gap = (max - picked) * cooling, mass = kept * own_mass;
      V value =
          kPlain ? gap
                 : times_or_zero(kept, dense ? stats.at(kGapSum, r) : times_or_zero(own_mass, gap));
      V uniform = 0, extra = 0;  // the smoothed target of each class, and its mass
      if (!kPlain && self.smoothing_ > 0) {
        const V spread = self.smoothing_ * (dense ? stats.at(kTargetSum, r) : 1);
        uniform = keep(!n.empty, spread / stats.at(kUnmasked, r));
        extra = uniform * stats.at(kSmoothMass, r);
        value += times_or_zero(uniform * double(job_.classes), stats.at(kSmoothGapSum, r));
        value += keep(n.empty & (spread > 0), kInf);
      }
      const V all_mass = kPlain ? mass : mass + extra;
      value = fma(all_mass, n.log, value) + (n.inverse - n.inverse);
      if (!kPlain && self.z_loss_ > 0) {
        const V log_sum = fma(max, cooling, n.log);
        const V pull = times_or_zero(self.z_loss_ * (weighted ? own_mass : 1), log_sum);
        value += times_or_zero(pull, log_sum), extra += keep(!n.empty, 2 * pull);
      }
      sum.add(r, value);
      if (dense && weighted)
        total_weight += sum.weight(r) * widen(keep(V::load(self.targets.live + r) != 0, own_mass));
      if (want < Want::kGrad) continue;

      const V factor = sum.factor(r, scale), unit = factor * n.inverse;
      const V at_top = unit * (kPlain ? -n.rest : fma(-mass, n.rest, extra));
      (kPlain ? unit : unit * (mass + extra)).store(self.per_share_ + r);
      if (!kPlain) (factor * uniform).store(self.per_class_ + r);
      if (dense) {
        (factor * kept).store(self.per_mass_ + r);
        select(n.rest < 0.5, max, kNaN).store(self.leader_ + r);
        fma(factor * kept, stats.at(kLowMass, r), at_top).store(self.plus_ + r);
      } else {
        const V own = kPlain ? at_top : at_top - factor * uniform * own_mass;
        keep(picked != max, 1).store(self.times_ + r);
        select(picked != max, -factor * mass, own).store(self.plus_ + r);
      }
      if (want != Want::kCurvature) continue;
      (unit * all_mass * (1 / self.temperature_)).store(self.fisher_ + r);
      n.inverse.store(self.inverse_ + r), (n.rest * n.inverse).store(self.top_rest_ + r);
    }
    totals.value += sum.total();
    if (dense && weighted) totals.weight += sum_lanes(total_weight);
  }

  template <bool kSmooths, Lanes kWay>
  void emit_grad(Tile<T, kWay>& tile) const {
    const Plane<T> x = logits(tile), e = shares(tile), q = tile.target, grad = tile.grads[0];
    const auto weight = class_weight(tile.window);
    const auto complete = [=](auto cell, auto g, auto live, auto per_class) FL_ALWAYS {
      if (kSmooths) g -= keep(cell.load(x) != -kInf, per_class * weight(cell));
      return keep(live != 0, g);
    };
    if (!job_.probabilities) {
      const auto body = [=](auto cell, auto per_share, auto live, auto per_class) FL_ALWAYS {
        return complete(cell, cell.load(e) * per_share, live, per_class);
      };
      return fill_with_labels(tile, grad, targets.labels, times_, plus_, body, per_share_,
                              targets.live, per_class_);
    }
    const auto body = [=](auto cell, auto per_share, auto live, auto per_class, auto per_mass,
                          auto leader, auto at_leader) FL_ALWAYS {
      const auto g = fma(-per_mass, weight(cell) * cell.load(q), cell.load(e) * per_share);
      cell.store(grad,
                 complete(cell, select(cell.load(x) == leader, at_leader, g), live, per_class));
    };
    tile.sweep().each(body, per_share_, targets.live, per_class_, per_mass_, leader_, plus_);
  }

  // The Fisher information is sum(t) p (1 - p).
  template <Lanes kWay>
  void emit_curvature(Tile<T, kWay>& tile) const {
    const Plane<T> e = shares(tile), curvature = tile.curvatures[0];
    const auto body = [=](auto cell, auto fisher, auto inverse, auto top_rest,
                          auto live) FL_ALWAYS {
      const auto share = cell.load(e),
                 others = select(share == 1, top_rest, fma(-share, inverse, 1));
      cell.store(curvature, keep(live != 0, fisher * share * others));
    };
    tile.sweep().each(body, fisher_, inverse_, top_rest_, targets.live);
    for (int power = 0; cap_ > 0 && power < 2; ++power)
      times_slopes(tile, curvature, tile.work(kSlopes));
  }

  const Job& job_;
  double scale_, smoothing_, temperature_, cap_, z_loss_;
  const T* class_weights_;
  // For each row: grad = share per_share - mass per_mass - class weight per_class. At the label
  // it is then multiplied by times and added to plus. For probabilities, it is just plus at a
  // logit that equals `leader`: the maximum, where that has most of the probability.
  T *per_share_, *per_mass_, *per_class_, *times_, *plus_, *leader_;
  T *fisher_, *inverse_, *top_rest_;
};

}  // namespace fusedloss
