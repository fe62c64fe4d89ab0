// The two sweeps at the heart of every softmax: the maximum, then one exp for each element.
#pragma once

#include "kernels/rowwise/stats.hpp"
#include "kernels/rowwise/tile.hpp"

namespace fusedloss {

// Calls body(std::true_type) or body(std::false_type), so that a loop is compiled for each.
template <class Body>
FL_INLINE void either(bool flag, const Body& body) {
  flag ? body(std::true_type()) : body(std::false_type());
}

template <class T, Lanes kWay>
void find_max(const Sweep<T, kWay>& sweep, Plane<T> logits, const Stats<T>& stats) {
  sweep.template fold<Max, 1>(
      {stats[kMax]}, [=](auto cell) FL_ALWAYS { return std::array{cell.load(logits, -kInf)}; });
}

// Adds up the shares exp((logit - top) / temperature), and keeps them if `shares` has data.
// This sweep is bound by arithmetic, so it is the one that fetches the next tile.
template <class T, Lanes kWay>
void exponentiate(const Tile<T, kWay>& tile, const T* live, Plane<T> logits, const T* top,
                  double inverse_temperature, Plane<T> shares, const Stats<T>& stats) {
  const Ahead first = tile.next_input, second = tile.next_grad;
  const T factor = inverse_temperature;
  either(shares.data, [&](auto stores) {
    either(inverse_temperature != 1, [&](auto tempered) {
      const auto body = [=](auto cell, auto max) FL_ALWAYS {
        cell.prefetch(first), cell.prefetch(second);
        const auto x = cell.load(logits, -kInf);
        const auto share = exp_nonpositive<true>(tempered ? (x - max) * factor : x - max);
        if (stores) cell.store(shares, share);
        return std::array{share, keep(x != max, share)};
      };
      tile.sweep(live).template fold<Sum, 2>({stats[kSum], stats[kLowSum]}, body, top);
    });
  });
}

// The shares of a part of a row that was measured earlier.
template <class T, Lanes kWay>
void exponentiate_again(const Tile<T, kWay>& tile, const T* live, Plane<T> logits, const T* top,
                        double inverse_temperature, Plane<T> shares) {
  Scratch scratch;
  exponentiate(tile, live, logits, top, inverse_temperature, shares, {scratch, tile.window.rows});
}

}  // namespace fusedloss
