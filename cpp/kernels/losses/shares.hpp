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
  V low_sum;  // of the shares of the logits below the maximum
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
      const auto body = [=](auto cell, auto max) FL_ALWAYS {
        cell.prefetch(first);
        cell.prefetch(second);
        const auto x = cell.load(plane, -kInf);
        const auto share = exp_nonpositive<true>(tempered ? (x - max) * factor : x - max);
        if (stores) cell.store(shares, share);
        return std::array{share, keep(x != max, share)};
      };
      tile.sweep(logits.live).template fold<Sum, 2>({found.sum, found.low_sum}, body, found.max);
    });
  });
}

// The shares of a part of a row that was measured earlier.
template <class T, Lanes kWay>
void exponentiate_again(Tile<T, kWay>& tile, const Logits<T>& logits, Plane<T> shares, T* maxima) {
  T* const unused = tile.row_work();
  exponentiate(tile, logits, shares, {.max = maxima, .sum = unused, .low_sum = unused});
}

}  // namespace fusedloss
