// The logarithm and its relatives. docs/accuracy.md has the range and error bound of each.
#pragma once

#include "kernels/math/exp.hpp"

namespace fusedloss {

// log x = power log 2 + f - f^2 curve, where x = 2^power (1 + f) and f is in [-0.25, 0.5).
template <class T>
class Log {
 public:
  FL_INLINE explicit Log(Vec<T> x) {
    reduce(x);
    f_ -= 1;
    fit();
  }
  // For a caller who knows x - 1 better than x.
  FL_INLINE Log(Vec<T> x, Vec<T> x_minus_one) {
    reduce(x);
    f_ = select(f_ == x, x_minus_one, f_ - 1);
    fit();
  }

  FL_INLINE Vec<T> value() const { return fma(power_, kLog2High<T>, low() + f_); }
  // y - log x, with an error of one rounding of 1 rather than of log x. For y = x - 1 the
  // leading terms cancel exactly, which leaves x - 1 - log x with a small relative error.
  FL_INLINE Vec<T> taken_from(Vec<T> y) const { return fma(power_, -kLog2High<T>, y) - f_ - low(); }
  // exp(y - log x), and its reciprocal.
  FL_INLINE ScaledExp<T> exp_over_x(Vec<T> y) const {
    return {taken_from(y), y, -power_, tail_ - f_};
  }
  FL_INLINE ScaledExp<T> x_over_exp(Vec<T> y) const {
    return {-taken_from(y), -y, power_, f_ - tail_};
  }

 private:
  // Leaves 1 + f in f_.
  FL_INLINE void reduce(Vec<T> x) { split(x, f_, power_); }
  FL_INLINE void fit() { tail_ = f_ * f_ * rational<LogFit>(f_); }
  FL_INLINE Vec<T> low() const { return fma(power_, kLog2Low<T>, -tail_); }
  Vec<T> power_, f_, tail_;
};

template <class T>
FL_INLINE Vec<T> log(Vec<T> x) {
  return Log<T>(x).value();
}

template <class T>
FL_INLINE Vec<T> log1p(Vec<T> x) {
  return Log<T>(1 + x, x).value();
}

template <class T>
FL_INLINE Vec<T> arcsinh(Vec<T> x) {
  const Vec<T> size = abs(x);
  const Mask<T> huge = size > 1e9;  // where the square may overflow, and the 1 beside it is lost
  const Vec<T> above_one = select(huge, size, size + x * x / (1 + sqrt(fma(x, x, 1))));
  const Vec<T> result = log1p(above_one) + keep(huge, kLog2);
  return select(x < 0, -result, result);
}

// log(1 + exp(x)), whose slope is the logistic function.
template <class T>
FL_INLINE Dual<T> softplus(Vec<T> x) {
  const Vec<T> e = exp_nonpositive(-abs(x));
  return {max(x, 0) + log1p(e), select(x > 0, 1, e) / (1 + e)};
}

}  // namespace fusedloss
