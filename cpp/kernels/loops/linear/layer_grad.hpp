// The gradient of a wide layer's weight and bias, while blocks of rows are added to it.
#pragma once

#include "kernels/loops/linear/sizes.hpp"

namespace fusedloss {

// The running gradient of the weight and the bias. A pointer is null if it is not wanted.
//
// A float that takes thousands of terms loses its digits. So the bias is summed in double, and so
// is the weight between blocks of rows, if there are many and there is room for `weight_total`.
template <class T>
struct LayerGrad {
  T* weight;
  double* weight_total;
  double* bias;
  // In place of `weight`, where the only block of rows writes each tile as it is made.
  const View* weight_result;

  bool has_weight() const { return weight || weight_result; }

  void clear(Range classes, Index depth) const {
    if (weight) std::fill_n(weight + classes.first * depth, classes.count * depth, 0);
    if (weight_total) std::fill_n(weight_total + classes.first * depth, classes.count * depth, 0);
    if (bias) std::fill_n(bias + classes.first, classes.count, 0);
  }

  // Called for each tile of classes, once a block of rows has been added to it.
  void end_block(Range classes, Index depth) const {
    if (!weight_total) return;
    for (Index i = classes.first * depth; i < classes.end() * depth; ++i) {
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

  void store(const Job& job, const Schedule& schedule) const {
    constexpr Index kRun = 256;
    const auto store_all = [&](const View& view, const auto* sum, Index length) {
      if (!sum || reinterpret_cast<const char*>(sum) == view.data) return;
      const auto store_run = [&](Index run, const Schedule&) {
        const Range classes = piece(run * kRun, kRun, job.classes);
        write(grid_of(view, classes, {0, length}), sum + classes.first * length, length);
      };
      schedule.each(ceil_div(job.classes, kRun), 0.2 * job.classes * length, store_run);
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
  LayerGrads(const Job& job, Scratch& scratch, const LinearSizes<T>& sizes)
      : weights_(job.classes * job.columns), classes_(job.classes) {
    const Index count = sizes.ranges;
    const bool has_total = sizes.sums_in_double;
    if (const View& view = job.grads[kWeight]; view.data) {
      const bool plain = (job.columns == 1 || view.column_stride == sizeof(T)) &&
                         view.strides[0] == job.columns * Index{sizeof(T)} &&
                         is_native<T>(view, view.data);
      const bool in_place = view.data == job.outputs[kWeight].data;  // and read until the end
      if (plain && !in_place && !has_total) result_ = reinterpret_cast<T*>(view.data);
      if (!plain && !in_place && job.samples <= sizes.block_rows) {
        first_.weight_result = &view;
      } else {
        first_.weight = scratch.take<T>((count - bool(result_)) * weights_);
      }
      if (has_total) first_.weight_total = scratch.take<double>(count * weights_);
    }
    if (job.grads[kBias].data) first_.bias = scratch.take<double>(count * classes_);
  }

  LayerGrad<T> operator[](Index i) const {
    const auto at = [](auto* data, Index offset) { return data ? data + offset : nullptr; };
    return {
        .weight = result_ && i == 0 ? result_ : at(first_.weight, (i - bool(result_)) * weights_),
        .weight_total = at(first_.weight_total, i * weights_),
        .bias = at(first_.bias, i * classes_),
        .weight_result = first_.weight_result};
  }

 private:
  const Index weights_, classes_;
  LayerGrad<T> first_ = {};
  T* result_ = nullptr;
};

}  // namespace fusedloss
