// Takes blocks of a dense X forward through a narrow layer, and their gradient back.
#pragma once

#include "kernels/loops/linear/block_loss.hpp"
#include "kernels/loops/linear/layer.hpp"
#include "kernels/loops/linear/lines.hpp"

namespace fusedloss {

// Whether X is read a column at a time, as one in Fortran order is.
inline bool lies_by_columns(const Job& job) {
  const View& x = job.outputs[kHidden];
  const Index step = std::abs(step_of(job.shape, x));
  return job.columns == 1 || (step != 0 && step < std::abs(x.column_stride));
}

// X is read as S, where it lies if it holds that type. The arithmetic is in T.
template <class S, class T>
class DenseRows {
  using Products = LineProducts<S, T>;

 public:
  using Number = T;

  // The weight, and its gradient, have a padded line for each output.
  static Planes<T> weight_layout(const Job& job) {
    return {nullptr, 1, round_up(job.columns, kLinePadding)};
  }
  static Index weight_size(const Job& job) {
    return job.weight_rows * weight_layout(job).output_step;
  }
  static Planes<T> output_layout(const Job&, Index capacity) {
    return {nullptr, 1, capacity + kLinePadding};
  }
  static double elements_a_row(const Job& job) { return job.columns; }

  // Two blocks stay in the second-level cache. A column is fetched in runs of several cache lines.
  static Index block_rows(const Job& job) {
    const bool by_columns = lies_by_columns(job);
    const Index fit = (by_columns ? 196608 : 49152) / (sizeof(S) * (job.columns + 1));
    return fit < 64 && !by_columns ? std::max<Index>(fit / 8 * 8, 8)
                                   : std::clamp<Index>(fit / 64 * 64, 64, 512);
  }

  DenseRows(const Job& job, const T* weight, Scratch& scratch, Index capacity)
      : job_(job),
        x_(job.outputs[kHidden]),
        by_columns_(lies_by_columns(job)),
        weight_{weight, job.weight_rows, job.columns, weight_layout(job).output_step},
        capacity_(capacity),
        copy_(scratch.take<S>(capacity * job.columns)),
        block_sum_(scratch.take<T>(weight_size(job) + kLinePadding)),
        x_grad_(scratch.take<T>(job.grads[kHidden].data ? capacity * weight_.pitch : 0)) {
    std::fill_n(block_sum_, weight_size(job), 0);
  }

  // Sets the first outputs of `rows` to their products. `next` will follow.
  Fault forward(Range rows, Range next, Planes<T> outputs) {
    rows_ = rows;
    block_ = in_place(rows);
    if (!block_.data) block_ = copied();
    const bool is_cached = job_.samples * job_.columns * sizeof(S) < (1 << 20);
    const Lines<S> later = next.count && !is_cached ? in_place(next) : Lines<S>{};
    ahead_ = later.data ? Prefetcher(later, job_.grads[kWeight].data ? 2 : 1) : Prefetcher();
    if (by_columns_) {
      Products::blends(block_, {weight_.data, weight_.count, weight_.pitch, 1}, outputs.data,
                       outputs.output_step, ahead_);
    } else {
      Products::dots(block_, weight_, outputs.data, outputs.output_step, ahead_);
    }
    is_finite_ = job_.want < Want::kGrad || all_finite(outputs.data, rows.count);
    return kNoTotals.fault;
  }

  // Adds the weight's gradient to `sum`, unless that is null, and stores that of X.
  void backward(Planes<T> grads, double* sum) {
    if (sum) add_weight_grad(grads, sum);
    if (!job_.grads[kHidden].data) return;
    Prefetcher none;
    LineProducts<T, T>::blends(weight_, {grads.data, rows_.count, 1, grads.output_step}, x_grad_,
                               weight_.pitch, none);
    for_each_poisonous_row(
        grads, [&](Index r) { std::fill_n(x_grad_ + r * weight_.pitch, job_.columns, 0); });
    write_window(job_.shape, job_.grads[kHidden], window(), Lanes::kAlong, x_grad_, weight_.pitch);
  }

 private:
  Window window() const { return {rows_.first, rows_.count, 0, job_.columns}; }

  // The lines of these rows, or no data unless they are plain.
  Lines<S> in_place(Range rows) const {
    const Index step = step_of(job_.shape, x_);
    const Index along = by_columns_ ? step : x_.column_stride;
    const Index across = by_columns_ ? x_.column_stride : step;
    const char* const data = x_.data + offset_of(job_.shape, x_, rows.first);
    const bool is_plain = along == sizeof(S) && is_native<S>(x_, data, across) &&
                          evenly_spaced(job_.shape, x_, rows.first, rows.count);
    return lines_of(is_plain ? reinterpret_cast<const S*>(data) : nullptr, rows.count,
                    across / Index{sizeof(S)});
  }

  Lines<S> lines_of(const S* data, Index rows, Index pitch) const {
    return by_columns_ ? Lines<S>{data, job_.columns, rows, pitch}
                       : Lines<S>{data, rows, job_.columns, pitch};
  }

  Lines<S> copied() const {
    const Index pitch = by_columns_ ? capacity_ : job_.columns;
    read_window(job_.shape, x_, window(), by_columns_ ? Lanes::kAcross : Lanes::kAlong, copy_,
                pitch);
    return lines_of(copy_, rows_.count, pitch);
  }

  static bool all_finite(const T* x, Index count) {
    Vec<T> zeros = 0;
    for (Index i = 0; i < count; i += kLanes<T>) {
      zeros = fma(Vec<T>::load(x + i, std::min<Index>(kLanes<T>, count - i), 0), 0, zeros);
    }
    return !any(zeros != 0);
  }

  // A masked row must add exactly 0, but 0 times a NaN is not that. Any NaN or infinity in a row
  // shows in its first product, so only then are the masked rows looked for.
  template <class Use>
  void for_each_poisonous_row(Planes<T> grads, const Use& use) const {
    for (Index r = 0; !is_finite_ && r < rows_.count; ++r) {
      bool is_masked = job_.classes || job_.weight.data;  // by an ignored label, or by a weight
      for (Index p = 0; p < weight_.count; ++p) is_masked &= grads.at(r, p) == 0;
      double weight = 0;
      if (is_masked && !job_.classes)
        read_samples(job_.shape, job_.weight, rows_.first + r, 1, &weight);
      if (is_masked && weight == 0) use(r);
    }
  }

  void add_weight_grad(Planes<T> grads, double* sum) {
    if (!is_finite_) block_ = copied();
    for_each_poisonous_row(grads, [&](Index r) {
      for (Index j = 0; j < job_.columns; ++j) {
        copy_[by_columns_ ? j * block_.pitch + r : r * block_.pitch + j] = 0;
      }
    });
    if (by_columns_) {
      for (Index p = 0; p < weight_.count; ++p)
        std::fill_n(&grads.at(rows_.count, p), kLinePadding, 0);
      Products::dots(block_, {grads.data, weight_.count, rows_.count, grads.output_step},
                     block_sum_, weight_.pitch, ahead_);
    } else {
      Products::blends(block_, {grads.data, weight_.count, grads.output_step, 1}, block_sum_,
                       weight_.pitch, ahead_);
    }
    for (Index i = 0, size = weight_size(job_); i < size; ++i) sum[i] += block_sum_[i];
  }

  const Job& job_;
  const View& x_;
  const bool by_columns_;
  const Lines<T> weight_;
  const Index capacity_;
  S* const copy_;
  T *const block_sum_, *const x_grad_;
  Range rows_ = {};
  Lines<S> block_ = {};
  Prefetcher ahead_;
  bool is_finite_ = true;
};

}  // namespace fusedloss
