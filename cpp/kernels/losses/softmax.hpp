// SciPy's three functions of a row, in the terms of shares.hpp:
//   logsumexp = max + log(1 + rest),   softmax = share / (1 + rest),
//   log_softmax = -gap - log(1 + rest).
// The last two leave their result where a loss would leave its gradient.
#pragma once

#include "kernels/loops/passes.hpp"
#include "kernels/losses/shares.hpp"

namespace fusedloss {

// The logarithms. As a value it is logsumexp, and as a gradient log_softmax.
template <class T>
class LogSoftmax {
 public:
  template <class F>
  using Stats = Shares<F>;
  static constexpr double kCost = 0.12;

  LogSoftmax(const Pass& pass, Scratch& scratch, Index rows)
      : per_row_(scratch.take<T>(round_up(rows, kRowPadding))),
        reduces_(pass.job.want == Want::kValue) {}

  bool overwrites() const { return true; }
  const T* values() const { return per_row_; }
  Totals begin(Range) const { return kNoTotals; }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Shares<T*>& stats, Totals&) const {
    find_max(tile.sweep(), tile.outputs[0], stats.max);
    exponentiate<T>(tile, {tile.outputs[0]}, {}, stats);
  }

  FL_INLINE void make_additive(Shares<Vec<double>>& a, Shares<Vec<double>>& b) const {
    fusedloss::make_additive(a, b, 1);
  }

  void finish(const Shares<T*>& stats, Index rows, Totals&) const {
    for (Index r = 0; r < rows; r += kLanes<RowGroup<T>>) {
      const Normaliser<RowGroup<T>> softmax(stats, r);
      const auto log = select(softmax.empty, -kInf, softmax.log);
      (reduces_ ? softmax.max + log : log).store(per_row_ + r);
    }
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Shares<T*>& stats, bool) const {
    const Plane<T> logits = tile.outputs[0], result = tile.grads[0];
    const auto shift = [=](auto cell, auto max, auto log)
                           FL_ALWAYS { cell.store(result, cell.load(logits) - max - log); };
    tile.sweep().each(shift, stats.max, per_row_);
  }

 protected:
  T* const per_row_;

 private:
  const bool reduces_;
};

template <class T>
class Softmax : public LogSoftmax<T> {
 public:
  using LogSoftmax<T>::LogSoftmax;

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Shares<T*>& stats, Totals&) const {
    find_max(tile.sweep(), tile.outputs[0], stats.max);
    exponentiate<T>(tile, {tile.outputs[0]}, shares(tile), stats);
  }

  void finish(const Shares<T*>& stats, Index rows, Totals&) const {
    for (Index r = 0; r < rows; r += kLanes<RowGroup<T>>) {
      const Normaliser<RowGroup<T>> softmax(stats, r);
      select(softmax.empty, kNaN, softmax.inverse).store(this->per_row_ + r);
    }
  }

  template <Lanes kWay>
  bool resumes(Tile<T, kWay>& tile) const {
    return !tile.ragged();
  }
  static const T* pivots(const Shares<T*>& stats) { return stats.max; }
  template <Lanes kWay>
  void resume(Tile<T, kWay>& tile, const T* pivots, const Shares<T*>& stats) const {
    rebase<T>(tile, shares(tile), pivots, stats.max, 1);
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Shares<T*>& stats, bool measured) const {
    const Plane<T> from = shares(tile), result = tile.grads[0];
    if (!measured) exponentiate_again<T>(tile, {tile.outputs[0]}, from, stats.max);
    const auto scale = [=](auto cell, auto inverse)
                           FL_ALWAYS { cell.store(result, cell.load(from) * inverse); };
    tile.sweep().each(scale, this->per_row_);
  }

 private:
  template <Lanes kWay>
  static Plane<T> shares(Tile<T, kWay>& tile) {
    return tile.ragged() ? tile.work(0) : tile.grads[0];
  }
};

}  // namespace fusedloss
