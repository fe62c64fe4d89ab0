// Takes blocks of a CSR X forward through a layer, and their gradient back, in double.
#pragma once

#include "kernels/loops/linear/block_loss.hpp"

namespace fusedloss {

// X holds values of type S, and indices of type I.
template <class S, class I>
class SparseRows {
  using V = Vec<double>;
  static constexpr Index W = kLanes<double>;

  // With several rows in the weight, the lanes run along the outputs.
  static Index pitch_of(const Job& job, Index count) {
    return job.weight_rows == 1 ? 1 : round_up(count, W);
  }

 public:
  using Number = double;

  static Planes<double> weight_layout(const Job& job) {
    return {nullptr, pitch_of(job, job.weight_rows), 1};
  }
  static Index weight_size(const Job& job) { return job.columns * weight_layout(job).row_step; }
  static Planes<double> output_layout(const Job& job, Index capacity) {
    return {nullptr, pitch_of(job, job.layer_outputs), job.weight_rows == 1 ? capacity : 1};
  }
  // Each costs several times as much as a dense one.
  static double elements_a_row(const Job& job) { return 6.0 * job.sparse.count / job.samples; }
  static Index block_rows(const Job& job) {
    return std::clamp<Index>(8192 / job.layer_outputs / 8 * 8, 8, 512);
  }

  SparseRows(const Job& job, const double* weight, Scratch&, Index)
      : job_(job),
        values_(static_cast<const S*>(job.sparse.values)),
        columns_(static_cast<const I*>(job.sparse.columns)),
        starts_(static_cast<const I*>(job.sparse.starts)),
        weight_(weight),
        pitch_(weight_layout(job).row_step) {}

  // Sets the first outputs of `rows` to their products, unless an index is out of range.
  Fault forward(Range rows, Range, Planes<double> outputs) {
    rows_ = rows;
    if (!is_sound(rows)) [[unlikely]] {
      while (is_sound({rows.first, 1})) ++rows.first;
      return {Argument::kSparseIndex, rows.first, 0};
    }
    for (Index r = 0; r < rows.count; ++r) {
      const Index first = starts_[rows.first + r], end = starts_[rows.first + r + 1];
      if (job_.weight_rows == 1) {
        outputs.data[r] = dot(first, end);
        continue;
      }
      for (Index p = 0; p < pitch_; p += W) {
        V sum = 0;
        for (Index i = first; i < end; ++i) {
          sum = fma(V(values_[i]), V::load(weight_ + columns_[i] * pitch_ + p), sum);
        }
        sum.store(&outputs.at(r, p));
      }
    }
    return kNoTotals.fault;
  }

  // Adds the weight's gradient to `sum`, unless that is null. A masked row's values are not read.
  void backward(Planes<double> grads, double* __restrict sum) const {
    for (Index r = 0; sum && r < rows_.count; ++r) {
      const Index first = starts_[rows_.first + r], end = starts_[rows_.first + r + 1];
      if (job_.weight_rows == 1) {
        const double grad = grads.data[r];
        for (Index i = first; grad != 0 && i < end; ++i) sum[columns_[i]] += grad * values_[i];
        continue;
      }
      for (Index p = 0; p < pitch_; p += W) {
        const V grad = V::load(&grads.at(r, p));
        if (!any(grad != 0)) continue;
        for (Index i = first; i < end; ++i) {
          double* const line = sum + columns_[i] * pitch_ + p;
          fma(V(values_[i]), grad, V::load(line)).store(line);
        }
      }
    }
  }

 private:
  // SciPy does not check the indices of a matrix that is made from its three arrays.
  bool is_sound(Range rows) const {
    using Unsigned = std::make_unsigned_t<I>;
    const I first = starts_[rows.first], end = starts_[rows.end()];
    int descents = first < 0 || end > job_.sparse.count;
    for (Index r = rows.first; r < rows.end(); ++r) descents |= starts_[r] > starts_[r + 1];
    if (descents) return false;
    Unsigned largest = 0;
    for (Index i = first; i < end; ++i) largest = std::max<Unsigned>(largest, columns_[i]);
    return first == end || largest < static_cast<std::uint64_t>(job_.columns);
  }

  // Two sums, so that a long row does not wait on one.
  double dot(Index i, Index end) const {
    double even = 0, odd = 0;
    for (; i + 1 < end; i += 2) {
      even += values_[i] * weight_[columns_[i]];
      odd += values_[i + 1] * weight_[columns_[i + 1]];
    }
    return i < end ? even + odd + values_[i] * weight_[columns_[i]] : even + odd;
  }

  const Job& job_;
  const S* const values_;
  const I *const columns_, *const starts_;
  const double* const weight_;
  const Index pitch_;
  Range rows_ = {};
};

}  // namespace fusedloss
