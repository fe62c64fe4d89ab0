// A Gaussian with a predicted variance: nll = (log variance + z^2) / 2 + constant, where
// z^2 = (mean - y)^2 / variance and the constant is log(2 pi) / 2.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/losses/spreads.hpp"

namespace fusedloss {

template <class T, class Spread>
struct Heteroscedastic : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, min_variance, beta, constant);
  static constexpr std::array kOutputs = {"mean", "spread"};
  static constexpr const char* kOutputRule = "give a positive variance";
  static constexpr double kCost = 0.3;
  static constexpr bool kHoistsLast = true;
  V min_variance, beta, constant;
  bool has_min_variance, has_beta;

  explicit Heteroscedastic(Options options)
      : min_variance(options.min_variance),
        beta(options.beta),
        constant(options.constant),
        has_min_variance(options.min_variance > 0),
        has_beta(options.beta != 0) {}

  bool is_plain() const { return has_min_variance == Spread::kClamps && !has_beta; }
  FL_INLINE void make_plain() {
    has_min_variance = Spread::kClamps;
    has_beta = false;
    if (!has_min_variance) min_variance = 0;
  }

  // With no minimum an invalid spread is extreme too, so float need not look twice.
  FL_INLINE Mask<T> invalid(V spread) const {
    return kIsFloat<T> && !has_min_variance ? Mask<T>{} : Spread::invalid(spread, min_variance);
  }

  FL_INLINE Mask<T> needs_double(V, V, V spread) const {
    return Spread::extreme(spread, has_min_variance);
  }

  FL_INLINE Terms<T, 2> operator()(V y, V mean, V spread) const {
    const V residual = mean - y;
    const Standardised<T> s =
        has_min_variance ? floored(residual, spread) : Spread::exact(residual, spread);
    // The second derivative of the log variance.
    const V bend = Spread::bend(spread, s) - s.slope * s.slope;
    Terms<T, 2> terms = {.value = fma(0.5, s.log_variance + s.z_squared, constant),
                         .grad = {s.pull, fma(-0.5, s.z_squared, 0.5) * s.slope},
                         .curvature = {s.precision, 0.5 * s.slope * s.slope},
                         .hessian = {s.precision, -s.pull * s.slope,
                                     0.5 * fma(s.z_squared * s.slope, s.slope,
                                               times_or_zero(bend, 1 - s.z_squared))}};
    if (has_beta) weigh_by_variance(terms, residual, s);
    return terms;
  }

  // Multiplies the gradient and the curvature by variance^beta.
  FL_INLINE void weigh_by_variance(Terms<T, 2>& terms, V residual, const Standardised<T>& s) const {
    const ScaledExp<T> factor(beta * s.log_variance);
    for_each_constant<2>([&](auto p) FL_ALWAYS {
      terms.grad[p] = factor.times(terms.grad[p]);
      terms.curvature[p] = factor.times(terms.curvature[p]);
    });
    // A term that has left the range cannot be brought back, so there the powers are joined first.
    const V size = abs(residual);
    const Mask<T> extreme =
        (abs(s.log_variance) > 20) | (size > 1e9) | ((size < 1e-20) & (size > 0));
    if (!any(extreme)) return;
    const ScaledExp<T> root(0.5 * (beta - 1) * s.log_variance);  // of variance^(beta - 1)
    const V scaled = root.times(residual), slope = factor.times(s.slope);
    const V by_spread = select(s.z_squared < 4, fma(-0.5, s.z_squared, 0.5) * slope,
                               0.5 * scaled * (scaled * s.slope) * (1 / s.z_squared - 1));
    terms.grad[0] = select(extreme, root.times(scaled), terms.grad[0]);
    terms.grad[1] = select(extreme, by_spread, terms.grad[1]);
    terms.curvature[0] = select(extreme, root.times(root.value()), terms.curvature[0]);
    terms.curvature[1] = select(extreme, 0.5 * s.slope * slope, terms.curvature[1]);
  }

  FL_INLINE Standardised<T> floored(V residual, V spread) const {
    const Dual<T> variance = Spread::variance(spread, min_variance);
    if constexpr (kIsFloat<T>) return from_variance(residual, variance);
    const Standardised<T> s = from_variance(residual, variance);
    // Where the variance overflows, the minimum is lost in rounding anyway.
    const Mask<T> huge = variance.value > std::numeric_limits<Scalar<T>>::max() / 4;
    return any(huge) ? select(huge, Spread::exact(residual, spread), s) : s;
  }
};

}  // namespace fusedloss
