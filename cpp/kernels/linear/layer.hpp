// The weight and bias of a linear layer, and their gradients, one tile of classes at a time.
#pragma once

#include "kernels/linear/product.hpp"
#include "kernels/samples.hpp"
#include "kernels/scratch.hpp"

namespace fusedloss {

// The weight's and the bias's views step over the classes with strides[0].
inline Grid classes_of(const View& view, Index first, Index count, Index length) {
  return {view,   view.data + first * view.strides[0],
          count,  view.strides[0],
          length, view.column_stride};
}

// Rows [first, first + count) of the weight, where they lie if they are plain, else in `buffer`.
template <class T>
Matrix<T> weight_tile(const Job& job, Index first, Index count, T* buffer) {
  const Grid grid = classes_of(job.outputs[1], first, count, job.columns);
  if (grid.step == sizeof(T) && grid.line_stride > 0 &&
      is_native<T>(grid.view, grid.data, grid.line_stride)) {
    return {reinterpret_cast<T*>(grid.data), count, job.columns,
            grid.line_stride / Index{sizeof(T)}};
  }
  read(grid, buffer, job.columns);
  return {buffer, count, job.columns, job.columns};
}

// logits = hidden weight' + bias, for the classes from `first` on.
template <class T>
void project(const Job& job, Matrix<T> hidden, Matrix<T> weight, Index first, Matrix<T> logits) {
  if (job.output_count > 2) {
    const View& bias = job.outputs[2];
    read(Grid{bias, bias.data + first * bias.strides[0], 1, 0, logits.columns, bias.strides[0]},
         logits.data, 0);
  } else {
    std::fill_n(logits.data, logits.columns, 0);
  }
  for (Index r = 1; r < logits.rows; ++r)
    std::copy_n(logits.data, logits.columns, logits.data + r * logits.pitch);
  add_product_with_transpose(logits, hidden, weight);
}

// The running gradient of the weight (length: its columns) or of the bias (length 1). It is summed
// in the result itself if that is a plain array of T, and otherwise in a buffer.
template <class T>
class LayerGrad {
 public:
  LayerGrad(const Job& job, int output, bool in_result)
      : view_(job.grads[output]), classes_(job.classes), length_(output == 1 ? job.columns : 1) {
    if (output >= job.output_count || !view_.data) return;
    const bool dense = (length_ == 1 || view_.column_stride == sizeof(T)) &&
                       view_.strides[0] == length_ * Index{sizeof(T)};
    const bool in_place = view_.data == job.outputs[output].data;  // and read until the end
    in_result_ = in_result && dense && !in_place && is_native<T>(view_, view_.data);
    data_ =
        in_result_ ? reinterpret_cast<T*>(view_.data) : buffer_.reserve<T>(classes_ * length_ + 1);
  }

  explicit operator bool() const { return data_; }
  Matrix<T> tile(Index first, Index count) const {
    return {data_ + first * length_, count, length_, length_};
  }

  void clear(Index first, Index count) const {
    if (data_) std::fill_n(data_ + first * length_, count * length_, 0);
  }
  void add(const LayerGrad& other) const {
    for (Index i = 0; data_ && i < classes_ * length_; ++i) data_[i] += other.data_[i];
  }
  void store() const {
    for (Index first = 0; data_ && !in_result_ && first < classes_; first += 256) {
      write(classes_of(view_, first, std::min<Index>(256, classes_ - first), length_),
            data_ + first * length_, length_);
    }
  }

 private:
  const View& view_;
  Index classes_, length_;
  Buffer buffer_;
  T* data_ = nullptr;
  bool in_result_ = false;
};

}  // namespace fusedloss
