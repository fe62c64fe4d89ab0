// Sums the gradient of a broadcast output back to that output's shape.
//
// Each chunk adds into its own doubles. After a wave these are added in chunk order, and the
// elements that no later sample touches are written out, so memory does not grow with the samples.
#pragma once

#include <vector>

#include "kernels/samples.hpp"

namespace fusedloss {

class BroadcastSum {
 public:
  BroadcastSum(const Shape& shape, const View& grad) : shape_(shape), result_(grad) {
    int leading = 0;  // the axes outside the first one that is summed
    while (leading < shape.axes && grad.strides[leading] != 0) ++leading;
    Index elements = 1;
    slots_.flat = shape.axes == 1;
    for (int axis = shape.axes - 1; axis >= 0; --axis) {
      const bool kept = grad.strides[axis] != 0;
      slots_.strides[axis] = kept ? elements * sizeof(double) : 0;
      if (kept) elements *= shape.extent[axis];
      if (axis >= leading) slab_samples_ *= shape.extent[axis], slab_elements_ = elements;
    }
    for (int axis = 0; axis < shape.axes; ++axis) {
      if (grad.strides[axis] == 0) continue;
      result_.strides[kept_.axes] = grad.strides[axis];
      kept_.extent[kept_.axes++] = shape.extent[axis];
    }
    if (kept_.axes == 0) kept_ = {1, {1}};
    result_.flat = kept_.axes == 1;
  }

  // A chunk should have several samples for each element that it must clear and hand over.
  Index least_chunk() const { return 4 * slab_elements_; }

  // Makes room for chunks of this size, and returns how many a wave may have.
  Index reserve(Index chunk, Index chunks) {
    chunk_ = chunk;
    pitch_ = round_up((chunk / slab_samples_ + 2) * slab_elements_, 8);
    const Index wave = std::min(chunks, std::clamp<Index>((1 << 20) / pitch_, 4, Schedule::kWave));
    parts_.resize(wave * pitch_);
    return wave;
  }

  // Adds a block of the chunk that starts at `chunk_first` and has this place in its wave.
  template <class T>
  void add(Index place, Index chunk_first, Index first, Index count, const T* block) {
    double* part = &parts_[place * pitch_];
    // Only offsets from the view's data are used, and those are moved to the chunk's own part.
    View slots = slots_;
    slots.data = reinterpret_cast<char*>(part) - first_element(chunk_first) * sizeof(double);
    for_each_grid(shape_, slots, first, count, [&](const Grid& grid, Index done) {
      for (Index i = 0; i < grid.lines; ++i) {
        double* to = reinterpret_cast<double*>(grid.data + i * grid.line_stride);
        const T* from = block + done + i * grid.length;
        if (grid.step == 0) {
          *to += sum(from, grid.length);
        } else {
          for (Index j = 0; j < grid.length; ++j) to[j] += from[j];
        }
      }
    });
  }

  void finish_wave(Index first, Index end) {
    for (double* part = parts_.data(); first < end; first += chunk_, part += pitch_) {
      const Index low = first_element(first) - written_;
      const Index high =
          first_element(std::min(end, first + chunk_) - 1) + slab_elements_ - written_;
      pending_.resize(high);
      for (Index i = low; i < high; ++i) pending_[i] += std::exchange(part[i - low], 0);
    }
    const Index complete = first_element(end) - written_;
    write_samples(kept_, result_, written_, complete, pending_.data());
    pending_.erase(pending_.begin(), pending_.begin() + complete);
    written_ += complete;
  }

 private:
  // The lowest element that this sample or a later one adds to.
  Index first_element(Index sample) const { return sample / slab_samples_ * slab_elements_; }

  template <class T>
  static FL_INLINE double sum(const T* from, Index count) {
    Index j = 0;
    double total = 0;
    if (count >= kLanes<T>) {
      Wide<T> lanes = 0;
      for (; j + kLanes<T> <= count; j += kLanes<T>) lanes += widen(Vec<T>::load(from + j));
      total = sum_lanes(lanes);
    }
    for (; j < count; ++j) total += from[j];
    return total;
  }

  const Shape& shape_;
  Shape kept_{};
  View result_, slots_{};
  Index slab_samples_ = 1, slab_elements_ = 1;  // in one step of the leading axes
  Index chunk_ = 0, pitch_ = 0, written_ = 0;
  std::vector<double> parts_, pending_;
};

}  // namespace fusedloss
