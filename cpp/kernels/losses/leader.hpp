// The first column that holds a row's maximum, or its first NaN, as in NumPy.
#pragma once

#include "kernels/losses/shares.hpp"

namespace fusedloss {

template <class V>
struct Leader {
  V logit, column;
};

// The highest score wins. A NaN scores above 0, a maximum from 0 down, and all else lower still.
template <class T, Lanes kWay>
void find_leader(const Tile<T, kWay>& tile, const T* live, Plane<T> logits,
                 const Leader<T*> found) {
  constexpr double kStep = 1 << 22;  // more than a tile's columns, and exact in their sum
  find_max(tile.sweep(live), logits, found.logit);
  const auto score = [=](auto cell, auto max) FL_ALWAYS {
    const auto x = cell.load(logits, -kInf);
    return std::array{select(x != x, kStep, select(x == max, 0, -kStep)) - cell.column_number()};
  };
  tile.sweep(live).template fold<Max, 1>({found.column}, score, found.logit);
  const double first = tile.window.column;
  for (Index r = 0; r < tile.window.rows; r += kLanes<RowGroup<T>>) {
    const auto best = rows_at(found.column, r);
    const auto has_nan = best > 0, is_empty = best <= -kStep;
    (select(has_nan, kStep, keep(is_empty, -kStep)) - best + first).store(found.column + r);
    select(has_nan, kNaN, select(is_empty, -kInf, rows_at(found.logit, r))).store(found.logit + r);
  }
}

// Leaves the leader of two parts in the earlier one.
FL_INLINE void make_additive(Leader<Vec<double>>& earlier, Leader<Vec<double>>& later) {
  const Mask<double> stays = (earlier.logit >= later.logit) | (earlier.logit != earlier.logit);
  earlier = {select(stays, earlier.logit, later.logit),
             select(stays, earlier.column, later.column)};
  later = {0, 0};
}

}  // namespace fusedloss
