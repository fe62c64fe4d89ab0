// A sum of terms x + log(1 + y), with one logarithm for several of them.
#pragma once

#include "kernels/math/log.hpp"

namespace fusedloss {

// (1 + a)(1 + b) = 1 + (a + b + a b). No y is negative, so tiny ones keep their digits.
template <class T>
class PooledLogs {
 public:
  FL_INLINE void add(Vec<T> x, Vec<T> y) {
    xs_ += x;
    ys_ = fma(ys_, y, ys_ + y);
    if (++count_ == kPool) flush();
  }

  FL_INLINE double total() {
    if (count_) flush();
    return sum_lanes(sum_);
  }

 private:
  // Few enough that a product of y up to 2^31 fits a float.
  static constexpr int kPool = 4;

  FL_INLINE void flush() {
    sum_ += widen(xs_ + log1p(ys_));
    xs_ = ys_ = 0;
    count_ = 0;
  }

  Vec<T> xs_ = 0, ys_ = 0;
  int count_ = 0;
  Wide<T> sum_ = 0;
};

}  // namespace fusedloss
