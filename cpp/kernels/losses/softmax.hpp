// logsumexp = max + log(1 + rest), softmax = share / (1 + rest) and log_softmax, as in SciPy.
// The last two leave their result where a loss would leave its gradient.
#pragma once

#include "kernels/rowwise/shares.hpp"

namespace fusedloss {

template <class T>
class Softmax {
  using V = Vec<RowGroup<T>>;

 public:
  static constexpr bool kSplits = true;
  static constexpr double kCost = 0.12;
  T* values;

  Softmax(const Job& job, double, Scratch& scratch, Index rows)
      : values(scratch.take<T>(round_up(rows, kRowPadding))),
        reduces_(job.want == Want::kValue),
        logarithm_(job.settings->options[0] != 0) {}

  bool overwrites() const { return true; }
  double inverse_temperature() const { return 1; }
  void begin(Index, Index, Totals&) {}

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T>& stats, Totals&) const {
    find_max(tile.sweep(), tile.outputs[0], stats);
    exponentiate<T>(tile, nullptr, tile.outputs[0], stats[kMax], 1,
                    logarithm_ ? Plane<T>() : shares(tile), stats);
  }

  void finish(const Stats<T>& stats, Index rows, Totals&) {
    for (Index r = 0; r < rows; r += kLanes<RowGroup<T>>) {
      const Normaliser<T> n(stats, r);
      const V log = select(n.empty, -kInf, n.log);
      const V value = reduces_     ? stats.at(kMax, r) + log
                      : logarithm_ ? log
                                   : select(n.empty, kNaN, n.inverse);
      value.store(values + r);
    }
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T>& stats, bool measured) const {
    const Plane<T> logits = tile.outputs[0], result = tile.grads[0];
    if (logarithm_) {
      const auto shift = [=](auto cell, auto max, auto log)
                             FL_ALWAYS { cell.store(result, cell.load(logits) - max - log); };
      return tile.sweep().each(shift, stats[kMax], values);
    }
    const Plane<T> e = shares(tile);
    if (!measured) exponentiate_again<T>(tile, nullptr, logits, stats[kMax], 1, e);
    const auto scale = [=](auto cell, auto inverse)
                           FL_ALWAYS { cell.store(result, cell.load(e) * inverse); };
    tile.sweep().each(scale, values);
  }

 private:
  template <Lanes kWay>
  static Plane<T> shares(Tile<T, kWay>& tile) {
    return tile.ragged() ? tile.work(0) : tile.grads[0];
  }

  bool reduces_, logarithm_;
};

}  // namespace fusedloss
