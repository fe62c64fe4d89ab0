// Lays views over the samples, then orders and merges the axes so that memory is walked in order.
#pragma once

#include "bindings/axes.hpp"

namespace fusedloss {

class Layout {
 public:
  explicit Layout(const Axes& samples) : samples_(samples) {}

  void add(View& view, const Axes& axes) {
    view.has_rows = axes.has_core;
    view.column_stride = axes.core_stride;
    view.broadcast = view.summed = false;
    for (int axis = 0; axis < samples_.count; ++axis) {
      view.strides[axis] = axes.stride(axis);
      view.broadcast |= axes.extent(axis) < samples_.extents[axis];
    }
    views_[view_count_++] = &view;
  }

  // Strides that count samples in C order, with `columns` columns before axis `core_axis`. The
  // position has a shape of its own, so that it never keeps the other views' axes from merging.
  void number(View& position, int core_axis, Index columns) {
    position.data = nullptr;
    position.item_size = 1;
    position.column_stride = 0;
    Index step = 1;
    for (int axis = samples_.count; axis >= 0; --axis) {
      if (axis < samples_.count) {
        position.strides[axis] = step;
        step *= samples_.extents[axis];
      }
      if (axis == core_axis) {
        position.column_stride = step;
        step *= columns;
      }
    }
  }

  // Gives the job its shape, in the memory order of `leader`.
  void arrange(const Axes& leader, Job& job) {
    int order[kMaxAxes], count = 0;
    Index strides[kMaxAxes];
    strides[0] = 0;  // with no axis it is never read, which GCC cannot see
    job.samples = 1;
    for (int axis = 0; axis < samples_.count; ++axis) {
      job.samples *= samples_.extents[axis];
      strides[axis] = leader.stride(axis);
      if (samples_.extents[axis] != 1) order[count++] = axis;
    }
    order_by_stride(order, count, strides);

    job.position_shape.axes = count;
    for (int i = 0; i < count; ++i) job.position_shape.extent[i] = samples_.extents[order[i]];
    rearrange(job.position, job.position_shape, order);

    Shape& shape = job.shape;
    int innermost[kMaxAxes];  // of the axes that each merged axis stands for
    shape.axes = 0;
    for (int i = 0; i < count; ++i) {
      if (i == 0 || !can_merge(order[i - 1], order[i])) shape.extent[shape.axes++] = 1;
      shape.extent[shape.axes - 1] *= samples_.extents[order[i]];
      innermost[shape.axes - 1] = order[i];
    }
    for (int v = 0; v < view_count_; ++v) rearrange(*views_[v], shape, innermost);
    if (count > 0) return;
    shape.axes = job.position_shape.axes = 1;
    shape.extent[0] = 1;
  }

 private:
  bool can_merge(int outer, int inner) const {
    for (int v = 0; v < view_count_; ++v) {
      const Index* strides = views_[v]->strides;
      if (strides[outer] != strides[inner] * samples_.extents[inner]) return false;
    }
    return true;
  }

  static void rearrange(View& view, const Shape& shape, const int* innermost) {
    view.flat = true;
    if (shape.axes <= 1) {
      view.strides[0] = shape.axes == 1 ? view.strides[innermost[0]] : view.item_size;
      return;
    }
    Index strides[kMaxAxes];
    strides[0] = 0;  // with no axis it is never read, which GCC cannot see
    for (int i = 0; i < shape.axes; ++i) strides[i] = view.strides[innermost[i]];
    for (int i = 0; i < shape.axes; ++i) {
      view.strides[i] = strides[i];
      view.flat &= i == 0 || strides[i - 1] == strides[i] * shape.extent[i];
    }
  }

  const Axes& samples_;
  View* views_[3 * kMaxOutputs + 4];
  int view_count_ = 0;
};

}  // namespace fusedloss
