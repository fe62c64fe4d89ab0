// NumPy's argmax, for rows of at most kMaxColumnsAcross columns: NumPy is slow on narrow rows only.
#pragma once

#include "kernels/loops/passes.hpp"
#include "kernels/losses/leader.hpp"

namespace fusedloss {

template <class T>
class Argmax {
 public:
  template <class F>
  using Stats = Leader<F>;
  static constexpr double kCost = 0.1;

  Argmax(const Pass&, Scratch& scratch, Index rows)
      : values_(scratch.take<T>(round_up(rows, kRowPadding))) {}

  bool overwrites() const { return true; }
  const T* values() const { return values_; }
  Totals begin(Range) const { return kNoTotals; }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Leader<T*>& stats, Totals&) const {
    find_leader<T>(tile, nullptr, tile.outputs[0], {.logit = stats.logit, .column = values_});
  }

  void finish(const Leader<T*>&, Index, Totals&) const {}

  template <Lanes kWay>
  void emit(Tile<T, kWay>&, const Leader<T*>&, bool) const {}

 private:
  T* const values_;
};

}  // namespace fusedloss
