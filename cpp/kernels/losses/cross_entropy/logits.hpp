// A tile's logits, after the temperature and the cap of cross-entropy's options.
#pragma once

#include "kernels/losses/cross_entropy.hpp"
#include "kernels/losses/cross_entropy/softcap.hpp"

namespace fusedloss {

template <class T>
struct CappedLogits {
  enum { kCapped, kSlopes, kPlanes };  // the tile's work planes that it takes
  CrossEntropyOptions options;
  const T* live;

  bool caps() const { return options.softcap > 0; }

  // Once for each tile, before the others.
  template <Lanes kWay>
  void begin(Tile<T, kWay>& tile) const {
    if (!caps()) return;
    soft_cap(tile, options.softcap, options.temperature, tile.work(kCapped), tile.work(kSlopes));
  }

  template <Lanes kWay>
  Logits<T> of(Tile<T, kWay>& tile) const {
    return {caps() ? tile.work(kCapped) : tile.outputs[0], live, inverse_temperature(options)};
  }

  // From a gradient in the capped logits.
  template <Lanes kWay>
  void chain(Tile<T, kWay>& tile, Plane<T> plane) const {
    if (caps()) times_slopes(tile, plane, tile.work(kSlopes));
  }
};

}  // namespace fusedloss
