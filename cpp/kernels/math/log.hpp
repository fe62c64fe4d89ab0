// The logarithm and its relatives. docs/accuracy.md has the range and error bound of each.
#pragma once

#include "kernels/math/exp.hpp"

namespace fusedloss {

// log x = power log 2 + f - f^2 curve, where x = 2^power (1 + f) and f is in [-0.25, 0.5).
// kIsNormal promises a positive normal x. Any other, even a NaN, then gives a meaningless number.
template <class T, bool kIsNormal = false>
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

  // Of 1 + x, for x in [0, 1].
  static FL_INLINE Log of_one_plus_fraction(Vec<T> x) {
    const Mask<T> halves = x >= 0.5;
    Log log;
    log.power_ = keep(halves, 1);
    log.f_ = select(halves, fma(x, 0.5, -0.5), x);
    log.fit();
    return log;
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
  Log() = default;
  // Leaves 1 + f in f_.
  FL_INLINE void reduce(Vec<T> x) {
    kIsNormal ? split_normal(x, f_, power_) : split(x, f_, power_);
  }
  FL_INLINE void fit() { tail_ = f_ * f_ * rational<LogFit>(f_); }
  FL_INLINE Vec<T> low() const { return fma(power_, kLog2Low<T>, -tail_); }
  Vec<T> power_, f_, tail_;
};

template <class T>
using NormalLog = Log<T, true>;

// For a loss whose needs_double holds wherever the argument is not normal.
template <class T>
using ModerateLog = Log<T, kIsFloat<T>>;

template <class T>
FL_INLINE Vec<T> log(Vec<T> x) {
  return Log<T>(x).value();
}

template <class T>
FL_INLINE Vec<T> log1p(Vec<T> x) {
  return Log<T>(1 + x, x).value();
}

// For x in [0, 1].
template <class T>
FL_INLINE Vec<T> log1p_of_fraction(Vec<T> x) {
  return Log<T>::of_one_plus_fraction(x).value();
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
  return {max(x, 0) + log1p_of_fraction(e), select(x > 0, 1, e) / (1 + e)};
}

}  // namespace fusedloss
