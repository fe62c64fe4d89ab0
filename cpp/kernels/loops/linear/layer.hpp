// The arrays of a linear layer, read a few rows or classes at a time.
#pragma once

#include "kernels/loops/linear/product.hpp"
#include "kernels/loops/schedule.hpp"

namespace fusedloss {

// The weight's and the bias's views step over the classes with strides[0].
inline Grid grid_of(const View& view, Range classes, Range columns) {
  return part_of(Grid{view, view.data, 0, view.strides[0], 0, view.column_stride}, classes,
                 columns);
}

inline bool has_target_layer(const Job& job) { return job.output_count > kTargetWeight; }

struct Layer {
  const View &input, &weight, &bias;
  const CompressedRows& sparse;  // the input, if it is sparse
  Index depth, classes;
  Argument damaged;  // what a bad sparse index is reported as

  static Layer of_outputs(const Job& job) {
    return {.input = job.outputs[kHidden],
            .weight = job.outputs[kWeight],
            .bias = job.outputs[kBias],
            .sparse = job.sparse,
            .depth = job.columns,
            .classes = job.classes,
            .damaged = Argument::kSparseIndex};
  }

  static Layer of_target(const Job& job) {
    return {.input = job.target,
            .weight = job.outputs[kTargetWeight],
            .bias = job.outputs[kTargetBias],
            .sparse = job.sparse_target,
            .depth = job.target_columns,
            .classes = job.classes,
            .damaged = Argument::kSparseTargetIndex};
  }

  template <class T>
  bool has_plain_weight() const {
    return weight.column_stride == sizeof(T) && weight.strides[0] > 0 &&
           is_native<T>(weight, weight.data, weight.strides[0]);
  }

  // What the `buffer` of weights_of() needs for so many classes.
  template <class T>
  Index room_for_weights(Index count) const {
    return has_plain_weight<T>() ? 0 : count * depth;
  }

  // Some rows of the weight, where they lie if it is plain, else in `buffer`.
  template <class T>
  Matrix<T> weights_of(Range some, T* buffer) const {
    const Grid grid = grid_of(weight, some, {0, depth});
    if (has_plain_weight<T>()) {
      const Index pitch = grid.line_stride / Index{sizeof(T)};
      return {reinterpret_cast<T*>(grid.data), some.count, depth, pitch};
    }
    read(grid, buffer, depth);
    return {buffer, some.count, depth, depth};
  }

  // The memory of as many rows of the weight after these, if they have no gaps between them.
  Upcoming weights_after(Range some) const {
    const Index step = weight.strides[0];
    if (step != depth * weight.item_size) return {};
    return {weight.data + some.end() * step, std::min(some.count, classes - some.end()) * step};
  }

  template <class T>
  void read_bias(Range some, T* to) const {
    if (!bias.data) return void(std::fill_n(to, some.count, 0));
    const Index step = bias.strides[0];
    read(Grid{bias, bias.data + some.first * step, 1, 0, some.count, step}, to, 0);
  }

  // Reads the input's rows from this sample on. A sparse row is made dense.
  template <class T>
  Fault read_input(const Shape& shape, Index sample, Matrix<T> to) const {
    if (!sparse.values) {
      read_window(shape, input, {sample, to.rows, 0, depth}, Lanes::kAlong, to.data, to.pitch);
      return kNoTotals.fault;
    }
    for (Index r = 0; r < to.rows; ++r) {
      if (!scatter(sample + r, to.row(r))) return {damaged, sample + r, 0};
    }
    return kNoTotals.fault;
  }

 private:
  // False if an index is out of range.
  template <class T>
  bool scatter(Index sample, T* row) const {
    const auto index = [&](const void* array, Index i) -> Index {
      return sparse.wide_indices ? static_cast<const std::int64_t*>(array)[i]
                                 : static_cast<const std::int32_t*>(array)[i];
    };
    std::fill_n(row, depth, 0);
    const Index first = index(sparse.starts, sample), end = index(sparse.starts, sample + 1);
    if (first < 0 || first > end || end > sparse.count) return false;
    for (Index i = first; i < end; ++i) {
      const Index column = index(sparse.columns, i);
      if (column < 0 || column >= depth) return false;
      row[column] += sparse.wide_values ? static_cast<const double*>(sparse.values)[i]
                                        : static_cast<const float*>(sparse.values)[i];
    }
    return true;
  }
};

// The logits of some classes for a block of rows, or their gradient.
template <class T>
struct LogitTile {
  Range classes;
  Lanes way;
  // It has a row for each class if the lanes run across the block's rows, and else one for each
  // of those.
  Matrix<T> matrix;

  Factor<T> by_class() const {
    return way == Lanes::kAcross ? Factor<T>::of_rows(matrix) : Factor<T>::of_columns(matrix);
  }
  Factor<T> by_row() const {
    return way == Lanes::kAcross ? Factor<T>::of_columns(matrix) : Factor<T>::of_rows(matrix);
  }
};

}  // namespace fusedloss
