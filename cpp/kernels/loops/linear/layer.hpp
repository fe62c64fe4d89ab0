// The weight and bias of a linear layer, and their gradients, one tile of classes at a time.
#pragma once

#include "kernels/loops/linear/product.hpp"
#include "kernels/loops/schedule.hpp"

namespace fusedloss {

// The weight's and the bias's views step over the classes with strides[0].
inline Grid grid_of(const View& view, Range classes, Range columns) {
  return part_of(Grid{view, view.data, 0, view.strides[0], 0, view.column_stride}, classes,
                 columns);
}

template <class T>
bool has_plain_weight(const Job& job) {
  const View& view = job.outputs[kWeight];
  return view.column_stride == sizeof(T) && view.strides[0] > 0 &&
         is_native<T>(view, view.data, view.strides[0]);
}

// Part of the weight, where it lies if it is plain, else in `buffer`.
template <class T>
Matrix<T> weight_tile(const Job& job, Range classes, Range columns, T* buffer) {
  const Grid grid = grid_of(job.outputs[kWeight], classes, columns);
  if (has_plain_weight<T>(job)) {
    const Index pitch = grid.line_stride / Index{sizeof(T)};
    return {reinterpret_cast<T*>(grid.data), classes.count, columns.count, pitch};
  }
  read(grid, buffer, columns.count);
  return {buffer, classes.count, columns.count, columns.count};
}

// Starts each row of the logits at the bias, for the classes from `first` on.
template <class T>
void fill_with_bias(const Job& job, Index first, Matrix<T> logits) {
  if (const View& bias = job.outputs[kBias]; bias.data) {
    const Index step = bias.strides[0];
    read(Grid{bias, bias.data + first * step, 1, 0, logits.columns, step}, logits.data, 0);
  } else {
    std::fill_n(logits.data, logits.columns, 0);
  }
  for (Index r = 1; r < logits.rows; ++r) std::copy_n(logits.data, logits.columns, logits.row(r));
}

// Adds the rows of a matrix to `sum`.
template <class T, class S>
void add_rows(Matrix<T> matrix, S* __restrict sum) {
  constexpr Index W = kLanes<T>, kRun = 8;  // rows that are added in T before they join a sum of S
  const Index whole = matrix.columns / W * W;
  for (Index first = 0; first < matrix.rows; first += kRun) {
    const Index end = std::min(matrix.rows, first + kRun);
    for (Index c = 0; c < matrix.columns; c += W) {
      const int count = c < whole ? W : matrix.columns - whole;
      Vec<T> run = 0;
      for (Index r = first; r < end; ++r) run += Vec<T>::load(matrix.row(r) + c, count, 0);
      T lanes[W];
      run.store(lanes);
      if (c < whole) {
        for (int i = 0; i < W; ++i) sum[c + i] += lanes[i];
      } else {
        for (int i = 0; i < count; ++i) sum[c + i] += lanes[i];
      }
    }
  }
}

// The running gradient of the weight and the bias. A pointer is null if it is not wanted.
//
// A float that takes thousands of terms loses its digits. So the bias is summed in double, and so
// is the weight between blocks of rows, if there are many and there is room for `weight_total`.
template <class T>
struct LayerGrad {
  T* weight;
  double* weight_total;
  double* bias;

  void clear(Range classes, Index depth) const {
    if (weight) std::fill_n(weight + classes.first * depth, classes.count * depth, 0);
    if (weight_total) std::fill_n(weight_total + classes.first * depth, classes.count * depth, 0);
    if (bias) std::fill_n(bias + classes.first, classes.count, 0);
  }

  // `by_logits` is the gradient of a tile of logits, whose classes start at `first`.
  void add_block(Index first, Matrix<T> by_logits, Matrix<T> hidden, Shelf& shelf) const {
    if (bias) add_rows(by_logits, bias + first);
    if (!weight) return;
    const Index depth = hidden.columns;
    add_transposed_product<T>({weight + first * depth, by_logits.columns, depth, depth}, by_logits,
                              hidden, shelf);
    if (!weight_total) return;
    for (Index i = first * depth; i < (first + by_logits.columns) * depth; ++i) {
      weight_total[i] += std::exchange(weight[i], 0);
    }
  }

  void add(const LayerGrad& other, Index classes, Index depth) const {
    const auto add_all = [](auto* sum, const auto* terms, Index count) {
      for (Index i = 0; sum && i < count; ++i) sum[i] += terms[i];
    };
    weight_total ? add_all(weight_total, other.weight_total, classes * depth)
                 : add_all(weight, other.weight, classes * depth);
    add_all(bias, other.bias, classes);
  }

  void store(const Job& job) const {
    const auto store_all = [&](const View& view, const auto* sum, Index length) {
      if (!sum || reinterpret_cast<const char*>(sum) == view.data) return;
      for (Index first = 0; first < job.classes; first += 256) {
        const Range classes = {first, std::min<Index>(256, job.classes - first)};
        write(grid_of(view, classes, {0, length}), sum + first * length, length);
      }
    };
    weight_total ? store_all(job.grads[kWeight], weight_total, job.columns)
                 : store_all(job.grads[kWeight], weight, job.columns);
    store_all(job.grads[kBias], bias, 1);
  }
};

// The memory of several running gradients. The first weight's is the result itself, if it can be.
template <class T>
class LayerGrads {
 public:
  LayerGrads(const Job& job, Scratch& scratch, Index count, bool has_total)
      : weights_(job.classes * job.columns), classes_(job.classes) {
    if (const View& view = job.grads[kWeight]; view.data) {
      const bool plain = (job.columns == 1 || view.column_stride == sizeof(T)) &&
                         view.strides[0] == job.columns * Index{sizeof(T)} &&
                         is_native<T>(view, view.data);
      const bool in_place = view.data == job.outputs[kWeight].data;  // and read until the end
      if (plain && !in_place && !has_total) result_ = reinterpret_cast<T*>(view.data);
      first_.weight = scratch.take<T>((count - bool(result_)) * weights_);
      if (has_total) first_.weight_total = scratch.take<double>(count * weights_);
    }
    if (job.grads[kBias].data) first_.bias = scratch.take<double>(count * classes_);
  }

  LayerGrad<T> operator[](Index i) const {
    const auto at = [](auto* data, Index offset) { return data ? data + offset : nullptr; };
    return {
        .weight = result_ && i == 0 ? result_ : at(first_.weight, (i - bool(result_)) * weights_),
        .weight_total = at(first_.weight_total, i * weights_),
        .bias = at(first_.bias, i * classes_)};
  }

 private:
  const Index weights_, classes_;
  LayerGrad<T> first_ = {};
  T* result_ = nullptr;
};

}  // namespace fusedloss
