// The heart of every softmax. A logit's gap is (max - logit) / temperature, and its share is
// exp(-gap). A row takes two sweeps: the maximum, then one exp for each element.
#pragma once

#include "kernels/loops/rows/tile.hpp"
#include "kernels/math/log.hpp"

namespace fusedloss {

template <class V>
struct Shares {
  V max;
  V sum;
  V low_sum;  // of the shares of the logits below the maximum; meaningless if `sum` is 2 or more
};

// A row's sum of shares is 1 + rest. Keeping the 1 apart keeps a confident prediction's digits.
// Under 1.5 exactly one logit is the maximum. Over it, subtracting 1 loses nothing.
template <class T>
FL_INLINE Vec<T> rest_of(Vec<T> sum, Vec<T> low_sum) {
  return select(sum >= 1.5, sum - 1, low_sum);
}

template <class T>
struct Normaliser {
  Vec<T> max;
  Mask<T> empty;  // every logit is -inf
  Vec<T> rest;
  Vec<T> log;  // of 1 + rest
  // NaN if a logit is +inf or NaN, else 0. It is not in `log`, so that log-sum-exp can be inf.
  Vec<T> undefined;
  Vec<T> inverse;  // of 1 + rest

  FL_INLINE Normaliser(const Shares<Scalar<T>*>& shares, Index row)
      : max(rows_at(shares.max, row)) {
    const Vec<T> sum = rows_at(shares.sum, row);
    empty = sum == 0;
    rest = rest_of(sum, rows_at(shares.low_sum, row));
    log = log1p(rest);
    undefined = sum - sum;
    inverse = 1 / (1 + rest) + undefined;
  }
};

// How the gaps in one part of a row grow when they are measured from the whole row's maximum.
struct Rise {
  Mask<double> none;
  Vec<double> height;
  Vec<double> factor;  // of the shares
};

// Measures two parts of a row from the higher of their maxima, which `a` alone then holds.
FL_INLINE std::array<Rise, 2> make_additive(Shares<Vec<double>>& a, Shares<Vec<double>>& b,
                                            double inverse_temperature) {
  const Vec<double> top = max(a.max, b.max);
  const auto raise = [&](Shares<Vec<double>>& part) FL_ALWAYS {
    const Mask<double> none = part.max == top;
    const Vec<double> height = keep(!none, (top - part.max) * inverse_temperature);
    const Vec<double> factor = exp_nonpositive(-height);
    part.sum *= factor;
    part.low_sum = select(none, part.low_sum, part.sum);
    return Rise{none, height, factor};
  };
  const std::array rises = {raise(a), raise(b)};
  a.max = top;
  b.max = 0;
  return rises;
}

template <class T, Lanes kWay>
void find_max(const Sweep<T, kWay>& sweep, Plane<T> logits, T* maxima) {
  sweep.template fold<Max, 1>(
      {maxima}, [=](auto cell) FL_ALWAYS { return std::array{cell.load(logits, -kInf)}; });
}

// The logits of a tile, and how they become shares.
template <class T>
struct Logits {
  Plane<T> plane;
  const T* live = nullptr;
  double inverse_temperature = 1;
};

// A long row is added up in pieces of this many columns.
template <class T>
constexpr Index kPieceOfRow = 32 * kLanes<T>;

// Keeping the maximum's share apart costs a fifth of the sweep, and matters only in a row whose sum
// is under 2. There, one piece alone has a lane that reaches 1. So the pieces are summed plainly,
// and that one again without the maximum. share(cell, max) and low_share(cell, max) give the terms.
template <class T, class Share, class LowShare>
[[gnu::noinline]] void sum_long_rows(const Sweep<T, Lanes::kAlong> rows, const Shares<T*> found,
                                     const Share share, const LowShare low_share) {
  const Sweep<T, Lanes::kAlong, 4> sweep = {rows.rows, rows.columns, rows.live};
  for (Index r = 0; r < sweep.rows; ++r) {
    found.sum[r] = found.low_sum[r] = 0;
    if (sweep.live && sweep.live[r] == 0) continue;
    const T max = found.max[r];
    Wide<T> others = 0;
    Vec<T> leading = 0;
    Range leader = {0, 0};
    for (Index c = 0; c < sweep.columns; c += kPieceOfRow<T>) {
      const Range piece = {c, std::min(kPieceOfRow<T>, sweep.columns - c)};
      const Vec<T> lanes = sweep.template fold_part<Sum>(
          r, piece, [&](auto cell) FL_ALWAYS { return share(cell, max); });
      if (leader.count == 0 && any(lanes >= 1)) {
        leader = piece;
        leading = lanes;
      } else {
        others += widen(lanes);
      }
    }
    const double sum = sum_lanes(others + widen(leading));
    if (sum != sum) {  // which may be a logit's NaN, or that of an infinite maximum
      others = 0;
      leader = {0, sweep.columns};
    }
    if (!(sum >= 2)) {
      others += widen(sweep.template fold_part<Sum>(
          r, leader, [&](auto cell) FL_ALWAYS { return low_share(cell, max); }));
    }
    found.low_sum[r] = sum_lanes(others);
    found.sum[r] = sum;
  }
}

// Adds up the shares below `found.max`, and keeps them if `shares` has data. This sweep is bound by
// arithmetic, so it is the one that fetches the next tile.
template <class T, Lanes kWay>
void exponentiate(const Tile<T, kWay>& tile, const Logits<T>& logits, Plane<T> shares,
                  const Shares<T*>& found) {
  const Ahead first = tile.next_input, second = tile.next_grad;
  const Plane<T> plane = logits.plane;
  const T factor = logits.inverse_temperature;
  either(shares.data, [&](auto stores) {
    either(logits.inverse_temperature != 1, [&](auto tempered) {
      const auto share_at = [=](auto cell, auto max) FL_ALWAYS {
        const auto x = cell.load(plane, -kInf);
        return exp_nonpositive<true>(tempered ? (x - max) * factor : x - max);
      };
      const auto share = [=](auto cell, auto max) FL_ALWAYS {
        cell.prefetch(first);
        cell.prefetch(second);
        const auto own = share_at(cell, max);
        if (stores) cell.store(shares, own);
        return own;
      };
      if constexpr (kWay == Lanes::kAlong) {
        // The shares may have taken the logits' place.
        const auto low_share = [=](auto cell, auto max) FL_ALWAYS {
          if (stores) return keep(cell.load(shares) != 1, cell.load(shares));
          return keep(cell.load(plane, -kInf) != max, share_at(cell, max));
        };
        if (tile.window.columns >= 3 * kPieceOfRow<T>) {
          return sum_long_rows(tile.sweep(logits.live), found, share, low_share);
        }
      }
      const auto both = [=](auto cell, auto max) FL_ALWAYS {
        const auto is_low = cell.load(plane, -kInf) != max;
        const auto own = share(cell, max);
        return std::array{own, keep(is_low, own)};
      };
      tile.sweep(logits.live).template fold<Sum, 2>({found.sum, found.low_sum}, both, found.max);
    });
  });
}

// Takes shares that were measured from a tile's own maxima to those of the whole rows.
template <class T, Lanes kWay>
void rebase(Tile<T, kWay>& tile, Plane<T> shares, const T* own_maxima, const T* maxima,
            T inverse_temperature) {
  T* const factors = tile.row_work();
  for (Index r = 0; r < tile.window.rows; r += kLanes<T>) {
    const Vec<T> drop = Vec<T>::load(own_maxima + r) - Vec<T>::load(maxima + r);
    exp_nonpositive(drop * inverse_temperature).store(factors + r);
  }
  const Ahead next = tile.next_grad;
  const auto scale = [=](auto cell, auto factor) FL_ALWAYS {
    cell.prefetch(next);
    cell.store(shares, cell.load(shares) * factor);
  };
  tile.sweep().each(scale, factors);
}

// The shares of a part of a row that was measured earlier.
template <class T, Lanes kWay>
void exponentiate_again(Tile<T, kWay>& tile, const Logits<T>& logits, Plane<T> shares, T* maxima) {
  T* const unused = tile.row_work();
  exponentiate(tile, logits, shares, {.max = maxima, .sum = unused, .low_sum = unused});
}

}  // namespace fusedloss
