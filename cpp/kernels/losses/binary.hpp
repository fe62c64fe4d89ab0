// A Bernoulli target with logit x: nll = a softplus(-x) + b softplus(x), where
// a = pos_weight y and b = 1 - y. With e = exp(-|x|) no term cancels in either tail.
#pragma once

#include "kernels/math/log.hpp"
#include "kernels/terms.hpp"

namespace fusedloss {

template <class T>
struct BinaryBase : LossBase<T> {
  static constexpr const char* kSupport = "between 0 and 1";
  static constexpr bool kClassTarget = true;
  using LossBase<T>::LossBase;
  static FL_INLINE Mask<T> unsupported(Vec<T> y) { return !((y >= 0) & (y <= 1)); }
};

// The second output is pos_weight, which torch lets differ between samples.
template <class T>
struct Binary : BinaryBase<T> {
  using V = Vec<T>;
  using Base = BinaryBase<T>;
  using Base::Base;
  static constexpr int kOutputs = 2;
  static constexpr double kCost = 0.4;

  struct Parameter {
    V value;
    static FL_INLINE Parameter fixed(double pos_weight) { return {pos_weight}; }
  };

  static FL_INLINE Terms<T, 2> terms(V y, V x, Parameter pos_weight) {
    const V a = pos_weight.value * y, b = 1 - y;
    const V e = exp_nonpositive(-abs(x)), likelier = 1 / (1 + e), log_sum = log1p(e);
    const Mask<T> positive = x > 0;
    const V against = select(positive, b, a), towards = select(positive, a, b);
    const V pull = fma(-towards, e, against) * likelier;
    return {.value = fma(a + b, log_sum, times_or_zero(against, abs(x))),
            .grad = {select(positive, pull, -pull), times_or_zero(y, max(-x, 0) + log_sum)},
            .curvature = {(a + b) * e * likelier * likelier, 0}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V x, V pos_weight) const {
    return terms(y, x, {pos_weight});
  }
};

}  // namespace fusedloss
