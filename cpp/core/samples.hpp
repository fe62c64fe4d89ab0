// The samples of a call in the caller's own axes: which shapes fit them, and how to walk them.
#pragma once

#include "core/array.hpp"

namespace fusedloss {

// An array's axes without the one that runs along its rows. Every shape is taken to go on with
// axes of length 1, which is how (N, 1) and (N,) come to be the same data.
struct Axes {
  int count = 0;
  Py_intptr_t extents[kMaxAxes], strides[kMaxAxes];
  Index column_stride = 0;

  Axes() = default;
  explicit Axes(const Array& array, int column_axis = -1) {
    for (int axis = 0; axis < array.axes(); ++axis) {
      if (axis == column_axis) {
        column_stride = array.stride(axis);
      } else {
        extents[count] = array.extent(axis), strides[count++] = array.stride(axis);
      }
    }
  }

  Index extent(int axis) const { return axis < count ? extents[axis] : 1; }
  Index stride(int axis) const { return extent(axis) == 1 ? 0 : strides[axis]; }
  // How many axes there are without the trailing ones of length 1.
  int significant() const {
    int n = count;
    while (n > 0 && extents[n - 1] == 1) --n;
    return n;
  }

  py::tuple shape() const {
    py::tuple all(count);
    for (int axis = 0; axis < count; ++axis) all[axis] = extents[axis];
    return all;
  }

  bool scalar() const { return significant() == 0; }
  bool leads(const Axes& samples) const {
    for (int axis = significant(); axis-- > 0;) {
      if (extents[axis] != samples.extent(axis)) return false;
    }
    return true;
  }
  bool matches(const Axes& samples) const { return leads(samples) && samples.leads(*this); }
  bool broadcasts_to(const Axes& samples) const {
    for (int axis = 0; axis < count; ++axis) {
      if (extents[axis] != 1 && extents[axis] != samples.extent(axis)) return false;
    }
    return count >= samples.significant();
  }
};

// Lays views over the samples, then orders and merges the axes so that memory is walked in order.
class Layout {
 public:
  explicit Layout(const Axes& samples) : samples_(samples) {}

  void add(View& view, const Axes& axes) {
    view.column_stride = axes.column_stride;
    view.summed = false;
    for (int axis = 0; axis < samples_.count; ++axis) view.strides[axis] = axes.stride(axis);
    views_[view_count_++] = &view;
  }

  // Strides that count samples in C order, with `columns` columns before axis `column_axis`.
  // The rank has a shape of its own, so that it never keeps the other views' axes from merging.
  void number(View& view, int column_axis, Index columns) {
    Index step = 1;
    view.column_stride = 0;
    for (int axis = samples_.count; axis >= 0; --axis) {
      if (axis < samples_.count) view.strides[axis] = step, step *= samples_.extents[axis];
      if (axis == column_axis) view.column_stride = step, step *= columns;
    }
  }

  void arrange(const Axes& leader, Job& job) {
    int order[kMaxAxes], count = 0;
    Index strides[kMaxAxes];
    job.samples = 1;
    for (int axis = 0; axis < samples_.count; ++axis) {
      job.samples *= samples_.extents[axis], strides[axis] = leader.stride(axis);
      if (samples_.extents[axis] != 1) order[count++] = axis;
    }
    order_by_stride(order, count, strides);

    Shape& shape = job.shape;
    job.rank_shape.axes = count;
    for (int i = 0; i < count; ++i) job.rank_shape.extent[i] = samples_.extents[order[i]];
    rearrange(job.rank, job.rank_shape, order);
    int innermost[kMaxAxes];  // of the axes that each merged axis stands for
    shape.axes = 0;
    for (int i = 0; i < count; ++i) {
      const int axis = order[i];
      bool merges = i > 0;
      for (int v = 0; merges && v < view_count_; ++v) {
        merges =
            views_[v]->strides[order[i - 1]] == views_[v]->strides[axis] * samples_.extents[axis];
      }
      if (!merges) shape.extent[shape.axes++] = 1;
      shape.extent[shape.axes - 1] *= samples_.extents[axis], innermost[shape.axes - 1] = axis;
    }
    for (int v = 0; v < view_count_; ++v) rearrange(*views_[v], shape, innermost);
    if (count == 0) shape.axes = job.rank_shape.axes = 1, shape.extent[0] = 1;
  }

 private:
  static void rearrange(View& view, const Shape& shape, const int* innermost) {
    view.flat = true;
    if (shape.axes <= 1) {
      view.strides[0] = shape.axes == 1 ? view.strides[innermost[0]] : view.item_size;
      return;
    }
    Index strides[kMaxAxes];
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
