// A Bernoulli target with logit x: nll = a softplus(-x) + b softplus(x), where
// a = pos_weight y and b = 1 - y. With e = exp(-|x|) no term cancels in either tail.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/losses/focal.hpp"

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
    const V e = exp_nonpositive(-abs(x)), likelier = 1 / (1 + e), log_sum = log1p_of_fraction(e);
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

// The same times the focal factor, with miss = y (1 - p) + (1 - y) p.
template <class T>
struct FocalBinary : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, pos_weight, focal_gamma);
  static constexpr std::array kOutputs = {"logit"};
  static constexpr Support kSupport = kUnitInterval;
  static constexpr Content kContent = Content::kClass;
  static constexpr double kCost = 0.7;
  Options options;

  explicit FocalBinary(Options options) : options(options) {}

  // With a small gamma, the factor matters long after the miss has underflowed.
  FL_INLINE Mask<T> needs_double(V, V x) const {
    return abs(x) > (options.focal_gamma < 1 ? 80 : kInf);
  }

  FL_INLINE Terms<T, 1> operator()(V y, V x) const {
    const Terms<T, 2> plain = Binary<T>::terms(y, x, {options.pos_weight});
    const V gamma = options.focal_gamma, e = exp_nonpositive(-abs(x)), likelier = 1 / (1 + e);
    const Mask<T> positive = x > 0;
    const V odds = fma(select(positive, y, 1 - y), e, select(positive, 1 - y, y));
    const V miss = min(odds * likelier, 1), factor = focal_factor(miss, options.focal_gamma);
    // The derivative of log(miss), and its product with gamma and the plain loss.
    const V slope = keep(e != 0, fma(-2, y, 1) * likelier * (e / odds));
    const V pull = times_or_zero(slope, gamma * plain.value);
    const V bend = fma(gamma - 1, slope, select(positive, e - 1, 1 - e) * likelier);
    // For a hard label: the plain curvature, times what multiplies the plain gradient, times
    // 1 + gamma p. That is positive, and near the Hessian wherever that is.
    const V hit = 1 - miss;
    return {.value = factor * plain.value,
            .grad = {factor * (plain.grad[0] + pull)},
            .curvature = {factor * fma(gamma, hit, 1) * fma(abs(pull), hit, plain.curvature[0])},
            .hessian = {factor *
                        (fma(2 * gamma * slope, plain.grad[0], plain.hessian[0]) + pull * bend)}};
  }
};

}  // namespace fusedloss
