// A Bernoulli target with logit x: nll = a softplus(-x) + b softplus(x), where
// a = pos_weight y and b = 1 - y. With e = exp(-|x|) no term cancels in either tail.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/log.hpp"

namespace fusedloss {

// The second output is pos_weight, which torch lets differ between samples.
template <class T>
struct Binary : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(FixedOptions, pos_weight);
  static constexpr std::array kOutputs = {"logit", "pos_weight"};
  static constexpr Support kSupport = kUnitInterval;
  static constexpr Content kContent = Content::kClass;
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
    const V curvature = (a + b) * e * likelier * likelier;
    return {.value = fma(a + b, log_sum, times_or_zero(against, abs(x))),
            .grad = {select(positive, pull, -pull), times_or_zero(y, max(-x, 0) + log_sum)},
            .curvature = {curvature, 0},
            .hessian = {curvature, -y * select(positive, e, 1) * likelier, 0}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V x, V pos_weight) const {
    return terms(y, x, {pos_weight});
  }
};

}  // namespace fusedloss
