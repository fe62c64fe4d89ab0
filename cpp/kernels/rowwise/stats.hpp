// What a sweep learns about each row, and how the findings for parts of a row are merged.
#pragma once

#include "kernels/math/log.hpp"
#include "kernels/rowwise/sweep.hpp"
#include "kernels/scratch.hpp"

namespace fusedloss {

// A logit's gap is (max - logit) / temperature and its share is exp(-gap). A target's mass is its
// probability times its class weight. A gap sum is the sum of mass times gap.
enum Stat {
  kMax,
  kSum,     // of the shares
  kLowSum,  // of the shares of the logits below the maximum
  kPicked,  // the label's logit
  kTopMass,
  kLowMass,
  kGapSum,
  kTargetSum,
  kSmoothMass,    // for a target of 1 on every unmasked class
  kSmoothGapSum,  // over the number of classes, so that huge gaps do not overflow it
  kUnmasked,
  kStatCount
};

template <class T>
struct Stats {
  T* data;
  Index pitch;

  Stats(T* data, Index pitch) : data(data), pitch(pitch) {}
  Stats(Scratch& scratch, Index rows) : pitch(round_up(rows, kRowPadding)) {
    data = scratch.take<T>(kStatCount * pitch);
  }
  FL_INLINE T* operator[](Stat stat) const { return data + stat * pitch; }
  FL_INLINE Vec<RowGroup<T>> at(Stat stat, Index row) const {
    return Vec<RowGroup<T>>::load((*this)[stat] + row);
  }

  // As for rows with no columns.
  void clear(T lowest = std::numeric_limits<T>::lowest()) const {
    std::fill_n(data, pitch, lowest);
    std::fill_n(data + pitch, (kStatCount - 1) * pitch, 0);
  }
};

// A row's sum of shares is 1 + rest. Keeping the 1 apart keeps a confident prediction's digits.
template <class T>
struct Normaliser {
  Mask<RowGroup<T>> empty;  // every logit is -inf
  Vec<RowGroup<T>> rest, inverse, log;

  FL_INLINE Normaliser(const Stats<T>& stats, Index row) {
    const auto sum = stats.at(kSum, row);
    empty = sum == 0;
    // Under 1.5 exactly one logit is the maximum. Over it, subtracting 1 loses nothing.
    rest = select(sum >= 1.5, sum - 1, stats.at(kLowSum, row));
    log = log1p(rest);
    // A logit of +inf makes the sum NaN but not the rest, so that log-sum-exp can be inf.
    inverse = 1 / (1 + rest) + (sum - sum);
  }
};

// Running statistics for several parts of the same rows, each part owned by one task.
template <class T>
class PartialStats {
 public:
  PartialStats(Index parts, Index rows, double inverse_temperature, Index classes)
      : pitch_(round_up(rows, kRowPadding)),
        inverse_temperature_(inverse_temperature),
        classes_(classes) {
    data_ = buffer_.reserve<double>(parts * kStatCount * pitch_);
  }

  void clear(Index part) const { of(part).clear(std::numeric_limits<T>::lowest()); }
  void add(Index part, const Stats<T>& tile, Index rows) const { merge(of(part), tile, rows); }

  // Merges the parts in order. `total` has the pitch of this object.
  void total(Index parts, Index rows, const Stats<T>& total) const {
    for (Index part = 1; part < parts; ++part) merge(of(0), of(part), rows);
    std::copy_n(data_, kStatCount * pitch_, total.data);
  }

 private:
  using V = Vec<double>;
  Stats<double> of(Index part) const { return {data_ + part * kStatCount * pitch_, pitch_}; }

  template <class S>
  void merge(const Stats<double>& into, const Stats<S>& from, Index rows) const {
    for (Index r = 0; r < rows; r += kLanes<double>) {
      V a[kStatCount], b[kStatCount];
      FL_UNROLL for (int s = 0; s < kStatCount; ++s) {
        a[s] = V::load(into[Stat(s)] + r);
        double lanes[kLanes<double>];
        FL_UNROLL for (int i = 0; i < kLanes<double>; ++i) lanes[i] = from[Stat(s)][r + i];
        b[s] = V::load(lanes);
      }
      const V top = max(a[kMax], b[kMax]);
      rebase(a, top), rebase(b, top);
      top.store(into[kMax] + r);
      FL_UNROLL for (int s = 1; s < kStatCount; ++s)(a[s] + b[s]).store(into[Stat(s)] + r);
    }
  }

  // Measures the gaps from a higher maximum.
  FL_INLINE void rebase(V* s, V top) const {
    const Mask<double> same = s[kMax] == top;
    const V rise = keep(!same, (top - s[kMax]) * inverse_temperature_);
    s[kSum] *= exp_nonpositive(-rise);
    s[kLowSum] = select(same, s[kLowSum], s[kSum]);
    s[kGapSum] += times_or_zero(s[kTopMass] + s[kLowMass], rise);
    s[kLowMass] += keep(!same, s[kTopMass]);
    s[kTopMass] = keep(same, s[kTopMass]);
    s[kSmoothGapSum] += times_or_zero(s[kSmoothMass] * (1.0 / classes_), rise);
  }

  Buffer buffer_;
  double* data_;
  Index pitch_;
  double inverse_temperature_;
  Index classes_;
};

}  // namespace fusedloss
