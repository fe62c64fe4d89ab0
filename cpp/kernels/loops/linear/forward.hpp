// A block of a layer's input rows, and its logits in floating point.
#pragma once

#include "kernels/loops/linear/lines.hpp"
#include "kernels/loops/linear/sizes.hpp"
#include "kernels/memory/transpose.hpp"

namespace fusedloss {

template <class T>
class Forward {
  static constexpr Index W = kLanes<T>;
  static constexpr Index kRun = 8;  // classes that meet a few rows while they are in cache

 public:
  Forward(const Layer& layer, const LinearSizes<T>& sizes, Scratch& scratch)
      : layer_(layer),
        way_(sizes.way),
        width_(sizes.forward.tile_width),
        rows_{nullptr, sizes.block_rows, layer.depth, round_up(layer.depth + 1, kLinePadding)},
        packed_(scratch.take<T>(
            way_ == Lanes::kAcross ? Factor<T>::panels_size(rows_.rows, layer.depth) : 0)) {
    rows_.data = scratch.take<T>(rows_.rows * rows_.pitch);
    for (Index r = 0; r < rows_.rows; ++r)
      std::fill(rows_.row(r) + layer.depth, rows_.row(r + 1), 0);
  }

  Matrix<T> rows(Range some) const { return rows_.some_rows(some); }
  Fault read(const Shape& shape, Index sample, Range some) const {
    return layer_.read_input(shape, sample, rows(some));
  }

  // After the rows have been read.
  void begin(Index count) {
    count_ = count;
    for (Index first = 0; way_ == Lanes::kAcross && first < count; first += kPanel<T>) {
      const Matrix<T> panel = panels().panel(first);
      if (panel.columns % W) std::fill_n(panel.data, panel.rows * panel.pitch, 0);
      transpose(rows_.row(first), rows_.pitch, panel.columns, rows_.columns, panel.data,
                panel.pitch);
    }
  }

  // What a task needs for fill().
  struct Room {
    T *bias, *weights;
  };
  Room room(Scratch& scratch) const {
    const Index classes = way_ == Lanes::kAlong ? kRun : width_;
    return {scratch.take<T>(width_), scratch.take<T>(layer_.room_for_weights<T>(classes))};
  }

  void fill(const LogitTile<T>& tile, const Room& room) const {
    layer_.read_bias(tile.classes, room.bias);
    if (way_ == Lanes::kAlong) return fill_along(tile, room);
    fill_across(tile.matrix, layer_.weights_of(tile.classes, room.weights), room.bias, panels(),
                layer_.weights_after(tile.classes));
  }

  // Each row's logit for its own label, with the bits that fill() will give.
  void pick(const double* labels, T* logits, Shelf& shelf) const {
    Scratch scratch(shelf);
    T *const weights = scratch.take<T>(W * layer_.depth), *const square =
                                                              scratch.take<T>(W * W + 4);
    for (Index first = 0; first < count_; first += W) {
      const Index count = std::min(W, count_ - first);
      const Matrix<T> own = {weights, count, layer_.depth, layer_.depth};
      T bias[W];
      for (Index i = 0; i < count; ++i) {
        const Range label = {static_cast<Index>(labels[first + i]), 1};
        fusedloss::read(grid_of(layer_.weight, label, {0, layer_.depth}), own.row(i), own.pitch);
        layer_.read_bias(label, bias + i);
      }
      if (way_ == Lanes::kAlong) {
        Prefetcher none;
        add_dots({square, count, count, W}, own, bias, none);
      } else {
        Factor<T> lanes = panels();
        lanes.data = lanes.at(first, 0);
        lanes.count = count;
        fill_across({square, count, count, W}, own, bias, lanes, {});
      }
      for (Index i = 0; i < count; ++i) logits[first + i] = square[i * W + i];
    }
  }

 private:
  Factor<T> panels() const { return Factor<T>::in_panels(packed_, count_, layer_.depth); }

  static void fill_across(Matrix<T> logits, Matrix<T> weights, const T* bias,
                          const Factor<T>& lanes, Upcoming upcoming) {
    for (Index k = 0; k < logits.rows; ++k) {
      for (Index r = 0; r < logits.columns; r += W) Vec<T>(bias[k]).store(logits.row(k) + r);
    }
    add_product(logits, Factor<T>::of_rows(weights), lanes, upcoming);
  }

  // This is bound by reading the weight, so the next run is always being fetched.
  void fill_along(const LogitTile<T>& tile, const Room& room) const {
    for (Index k = 0; k < tile.classes.count; k += kRun) {
      const Range run = piece(k, kRun, tile.classes.count);
      const Range classes = {tile.classes.first + k, run.count};
      const Upcoming next = layer_.weights_after(classes);
      const int sweeps = std::max<int>(sizeof(T) / layer_.weight.item_size, 1);
      Prefetcher ahead(Lines<char>{next.data, next.bytes > 0, next.bytes, next.bytes}, sweeps);
      add_dots(tile.matrix.some_columns(run), layer_.weights_of(classes, room.weights),
               room.bias + k, ahead);
    }
  }

  void add_dots(Matrix<T> logits, Matrix<T> weights, const T* bias, Prefetcher& ahead) const {
    LineProducts<T, T>::dots({weights.data, weights.rows, weights.columns, weights.pitch},
                             {rows_.data, count_, rows_.columns, rows_.pitch}, logits.data,
                             logits.pitch, ahead);
    for (Index r = 0; r < logits.rows; ++r) {
      for (Index k = 0; k < logits.columns; ++k) logits.row(r)[k] += bias[k];
    }
  }

  const Layer layer_;
  const Lanes way_;
  const Index width_;
  Matrix<T> rows_;  // padded with zeros
  T* const packed_;
  Index count_ = 0;
};

}  // namespace fusedloss
