// The Hessian of log-sum-exp(a / temperature) times a vector v. With p = softmax(a / temperature),
//   p (v - sum(p v)) / temperature^2,
// which goes where a loss would leave the gradient in `a`. At a class that has most of the
// probability the difference would cancel, so there it is (rest v - the others' sum) / (1 + rest).
#pragma once

#include "kernels/loops/rows/row_weights.hpp"
#include "kernels/loops/rows/table.hpp"
#include "kernels/loops/signature.hpp"
#include "kernels/losses/shares.hpp"

namespace fusedloss {

FL_OPTIONS(SoftmaxSlopeOptions, temperature);

template <class T>
class SoftmaxSlope {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;

 public:
  template <class F>
  struct Stats {
    Shares<F> shares;
    F top, low;  // the sums of share v, at the maximum and below it
  };
  static constexpr double kCost = 0.18;

  SoftmaxSlope(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass),
        cooling_(1 / options_of<SoftmaxSlopeOptions>(pass.job).temperature),
        weights_(pass.job, scratch, rows),
        rows_(scratch, rows) {}

  bool overwrites() const { return true; }
  const T* values() const { return nullptr; }
  Totals begin(Range rows) const { return weights_.read(pass_, rows); }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T*>& stats, Totals&) const {
    const Plane<T> vector = tile.outputs[1], shares = shares_of(tile);
    const auto sweep = tile.sweep(weights_.live);
    find_max(sweep, tile.outputs[0], stats.shares.max);
    exponentiate<T>(tile, {tile.outputs[0], weights_.live, cooling_}, shares, stats.shares);
    const auto body = [=](auto cell) FL_ALWAYS {
      const auto share = cell.load(shares), term = share * cell.load(vector);
      return std::array{keep(share == 1, term), keep(share != 1, term)};
    };
    sweep.template fold<Sum, 2>({stats.top, stats.low}, body);
  }

  void finish(const Stats<T*>& stats, Index rows, Totals& totals) const {
    Wide<Rows> overflow = 0;  // the loop redoes in double what is not finite
    for (Index r = 0; r < rows; r += kLanes<Rows>) {
      const Normaliser<Rows> softmax(stats.shares, r);
      const V top = rows_at(stats.top, r), low = rows_at(stats.low, r);
      const V mean = select(softmax.empty, kNaN, (top + low) * softmax.inverse);
      const V factor = weights_.grad_factor(r, pass_.grad_scale * cooling_ * cooling_);
      mean.store(rows_.mean + r);
      (factor * softmax.inverse).store(rows_.per_share + r);
      select(softmax.rest < 0.5, 1, kNaN).store(rows_.leader + r);
      (fma(softmax.rest, top, -low) * softmax.inverse).store(rows_.at_leader + r);
      overflow += widen(keep(rows_at(weights_.live, r) != 0, mean * factor * 0));
    }
    totals.value += sum_lanes(overflow);
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T*>&, bool) const {
    const Plane<T> vector = tile.outputs[1], shares = shares_of(tile), result = tile.grads[0];
    const auto body = [=](auto cell, auto live, auto mean, auto per_share, auto leader,
                          auto at_leader) FL_ALWAYS {
      const auto share = cell.load(shares);
      const auto apart = select(share == leader, at_leader, cell.load(vector) - mean);
      cell.store(result, keep(live != 0, share * apart * per_share));
    };
    tile.sweep().each(body, weights_.live, rows_.mean, rows_.per_share, rows_.leader,
                      rows_.at_leader);
  }

 private:
  template <class F>
  struct PerRow {
    F mean, per_share;
    F leader, at_leader;  // a share of 1 if that has most of the probability, and otherwise NaN
  };

  template <Lanes kWay>
  static Plane<T> shares_of(Tile<T, kWay>& tile) {
    return tile.ragged() ? tile.work(0) : tile.grads[0];
  }

  const Pass& pass_;
  const double cooling_;
  const RowWeights<T> weights_;
  const Table<PerRow, T> rows_;
};

}  // namespace fusedloss
