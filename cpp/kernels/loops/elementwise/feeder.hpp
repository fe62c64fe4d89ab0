// Moves samples between a call's arrays and a block.
#pragma once

#include "kernels/loops/elementwise/block.hpp"
#include "kernels/loops/elementwise/rescaling.hpp"
#include "kernels/loops/weights.hpp"

namespace fusedloss {

template <class T>
class Feeder {
 public:
  static constexpr Index kGroup = kLanes<Group<T>>;
  static constexpr Index kSpan = 32 * kBlock<T>;  // the most samples to point at
  Block<T> block;

  Feeder(const Pass& pass, Scratch& scratch)
      : block(pass.job, scratch.shelf(), pass.grad_scale),
        pass_(pass),
        job_(pass.job),
        scratch_(scratch) {
    block.ahead = job_.samples > 65536 ? kBlock<T> : 0;
  }

  // From now on point() takes the last output, which is a scalar, as one number.
  void hoist_last() {
    read_samples(job_.shape, job_.outputs[job_.output_count - 1], 0, 1, &hoisted_);
    hoists_ = true;
  }

  // Points the block at the arrays themselves, for whole groups. Fails unless they are all plain.
  bool point(Range samples) {
    bool plain = pass_.weight_scale == 1 && !rescalings();
    const auto find = [&](const View& view) FL_ALWAYS -> T* {
      if (!view.data) return nullptr;
      T* data = in_place<T>(job_.shape, view, samples.first, samples.count);
      plain &= data && !view.summed;
      return data;
    };
    block.count = samples.count;
    block.weights = find(job_.weight);
    block.upstream = find(job_.upstream);
    block.values = find(job_.values);
    block.targets[0] = find(job_.target);
    for (int c = 1; plain && c < job_.target_count; ++c) {
      plain &= job_.target.column_stride % Index{sizeof(T)} == 0;
      block.targets[c] = block.targets[c - 1] + job_.target.column_stride / Index{sizeof(T)};
    }
    const int arrays = job_.output_count - hoists_;
    if (hoists_) {
      block.outputs[arrays] = &hoisted_;
      block.grads[arrays] = nullptr;
      block.hoisted_grad = &hoisted_grad_;
    }
    for (int p = 0; p < arrays; ++p) {
      block.outputs[p] = find(job_.outputs[p]);
      block.grads[p] = find(job_.grads[p]);
      block.curvatures[p] = find(job_.curvatures[p]);
    }
    return plain;
  }

  // Calls use(output, its place in a backup) for each output that the pointed block overwrites.
  template <class Use>
  void for_each_overwritten(const Use& use) {
    if (!backup_) backup_ = scratch_.take<T>(job_.output_count * std::min(kSpan, job_.samples));
    for (int p = 0; p < job_.output_count; ++p) {
      if (block.grads[p] == block.outputs[p]) use(block.grads[p], backup_ + p * block.count);
    }
  }

  // Fills the block with up to kBlock samples, through buffers where the arrays are not plain.
  // Fails if float cannot hold a target or a weight that counts.
  bool gather(Range samples) {
    const int outputs = job_.output_count;
    if (!buffers_) buffers_ = scratch_.take<T>((first_output() + 3 * outputs) * kPitch);
    samples_ = samples;
    block.hoisted_grad = nullptr;
    block.count = round_up(samples.count, kGroup);
    if (padded()) pad();
    if (!gather_weights() || !gather_target()) return false;
    block.upstream = input(job_.upstream, buffer(kUpstream));
    block.values = plain_or(job_.values, buffer(kValues));
    const bool together = interleaved(job_.outputs[0]);
    if (together) {
      read_window(job_.shape, job_.outputs[0], window(), Lanes::kAcross, output_buffer(0), kPitch);
    }
    for (int p = 0; p < outputs; ++p) {
      block.outputs[p] = together ? output_buffer(p) : input(job_.outputs[p], output_buffer(p));
      // Work in place goes through a buffer, so that the block can be done again.
      const bool overwrites = job_.in_place && job_.grads[p].data;
      block.grads[p] = overwrites ? grad_buffer(p) : plain_or(job_.grads[p], grad_buffer(p));
      block.curvatures[p] = plain_or(job_.curvatures[p], curvature_buffer(p));
      if constexpr (!kIsFloat<T>) {
        if (!rescalings()) continue;
        raw_to_output(rescalings()[p], block.outputs[p], block.count, output_buffer(p));
        block.outputs[p] = output_buffer(p);
      }
    }
    return true;
  }

  // Writes out the results that went to buffers, except those that are summed.
  void scatter() const {
    if constexpr (!kIsFloat<T>) {
      for (int p = 0; rescalings() && block.want == Want::kCurvature && p < job_.output_count;
           ++p) {
        rescale_results(rescalings()[p], block.outputs[p], block.count, block.grads[p],
                        block.curvatures[p]);
      }
    }
    put(job_.values, block.values, buffer(kValues));
    put_all(job_.grads, block.grads, grad_buffer(0));
    put_all(job_.curvatures, block.curvatures, curvature_buffer(0));
  }

 private:
  static constexpr Index kPitch = kBlock<T> + kLanes<T>;
  // The buffers. After the target's come the outputs', the gradients' and the curvatures'.
  enum { kWeights, kValues, kUpstream, kTarget };
  int first_output() const { return kTarget + job_.target_count; }

  const Rescaling* rescalings() const { return job_.settings->rescalings; }
  T* buffer(int number) const { return buffers_ + number * kPitch; }
  T* output_buffer(int p) const { return buffer(first_output() + p); }
  T* grad_buffer(int p) const { return output_buffer(job_.output_count + p); }
  T* curvature_buffer(int p) const { return output_buffer(2 * job_.output_count + p); }
  bool padded() const { return block.count != samples_.count; }
  Window window() const { return {samples_.first, samples_.count, 0, job_.output_count}; }

  // Padding has a weight of 0, and otherwise holds ones, which are in range and never slow.
  void pad() const {
    for (int number = 0; number < first_output() + job_.output_count; ++number) {
      Vec<Group<T>>(number != kWeights).store(buffer(number) + block.count - kGroup);
    }
  }

  // Whether the columns of a packed array lie side by side, and so are best moved together.
  bool interleaved(const View& view) const {
    return job_.packed && view.data && !view.summed && view.column_stride == view.item_size;
  }

  FL_INLINE T* plain_or(const View& view, T* spare) const {
    if (!view.data) return nullptr;
    if (padded() || view.summed) return spare;
    T* const data = in_place<T>(job_.shape, view, samples_.first, samples_.count);
    return data ? data : spare;
  }

  FL_INLINE const T* input(const View& view, T* spare) const {
    T* const data = plain_or(view, spare);
    if (data == spare) read_samples(job_.shape, view, samples_.first, samples_.count, spare);
    return data;
  }

  bool gather_weights() {
    T* const weights = buffer(kWeights);
    block.weights = weights;
    if (!job_.weight.data) {
      if (padded()) {
        std::fill_n(weights, samples_.count, 1);
      } else {
        block.weights = nullptr;
      }
      return true;
    }
    if constexpr (kIsFloat<T>) {
      // A product with a smaller weight would lose its digits, or mask the sample.
      const auto tiny = [](auto exact, Index) FL_ALWAYS { return (exact < 1e-30) & (exact != 0); };
      if (job_.weight.type == Type::kFloat64) return narrow_unless(tiny, job_.weight, weights);
    } else if (pass_.weight_scale != 1) {
      read_weights(pass_, samples_, weights);
      return true;
    }
    block.weights = input(job_.weight, weights);
    return true;
  }

  bool gather_target() {
    const View& target = job_.target;
    T* const y = buffer(kTarget);
    if (job_.target_count > 1) return gather_target_columns();
    if constexpr (kIsFloat<T>) {
      if (target.type == Type::kFloat64) {
        block.targets[0] = y;
        const auto inexact = [&](Wide<T> exact, Index i) FL_ALWAYS {
          const auto rounded = widen(narrow<T>(exact)) != exact;
          return block.weights ? rounded & (widen(Vec<T>::load(block.weights + i)) != 0) : rounded;
        };
        return narrow_unless(inexact, target, y);
      }
    }
    block.targets[0] = input(target, y);
    return whole_numbers_are_exact(y);
  }

  bool gather_target_columns() {
    if (kIsFloat<T> && job_.target.type == Type::kFloat64) return false;
    read_columns(job_.shape, job_.target, samples_, job_.target_count, buffer(kTarget), kPitch);
    for (int c = 0; c < job_.target_count; ++c) {
      block.targets[c] = buffer(kTarget + c);
      if (!whole_numbers_are_exact(block.targets[c])) return false;
    }
    return true;
  }

  // Reads doubles as floats, and fails if lost(vector of them, its place) holds anywhere.
  template <class Lost>
  bool narrow_unless(const Lost& lost, const View& view, T* to) const {
    alignas(64) double spare[kBlock<T>];
    const double* from = spare;
    if (padded()) {
      read_samples(job_.shape, view, samples_.first, samples_.count, spare);
      std::copy(to + samples_.count, to + block.count, spare + samples_.count);
    } else {
      from = in_place_or_read(job_.shape, view, samples_.first, samples_.count, spare);
    }
    Mask<Doubles<T>> found = Wide<T>(0) != 0;
    for (Index i = 0, count = block.count; i < count; i += kLanes<T>) {
      const Wide<T> exact = Wide<T>::load(from + i);
      found = found | lost(exact, i);
      narrow<T>(exact).store(to + i);
    }
    return !any(found);
  }

  FL_INLINE bool whole_numbers_are_exact(const T* y) const {
    const View& target = job_.target;
    if (!kIsFloat<T> || target.type <= Type::kFloat64 || target.item_size <= 2) return true;
    using V = Vec<Group<T>>;
    V largest = 0;
    for (Index i = 0; i < block.count; i += kGroup) {
      const V size = abs(V::load(y + i));
      largest = max(largest, block.weights ? keep(V::load(block.weights + i) != 0, size) : size);
    }
    return !any(largest >= 0x1p24);
  }

  FL_INLINE void put(const View& view, const T* data, const T* spare) const {
    if (data != spare || view.summed) return;
    write_samples(job_.shape, view, samples_.first, samples_.count, data);
  }

  FL_INLINE void put_all(const View* views, T* const* data, const T* spare) const {
    if (interleaved(views[0])) {
      return write_window(job_.shape, views[0], window(), Lanes::kAcross, spare, kPitch);
    }
    for (int p = 0; p < job_.output_count; ++p) put(views[p], data[p], spare + p * kPitch);
  }

  const Pass& pass_;
  const Job& job_;
  Scratch& scratch_;
  T *buffers_ = nullptr, *backup_ = nullptr;
  Range samples_;
  bool hoists_ = false;
  T hoisted_;
  double hoisted_grad_;
};

}  // namespace fusedloss
