// A Gaussian with a predicted variance: nll = (log variance + z^2) / 2 + constant, where
// z^2 = (mean - y)^2 / variance and the constant is log(2 pi) / 2.
#pragma once

#include "kernels/losses/spreads.hpp"
#include "kernels/terms.hpp"

namespace fusedloss {

template <class T, class Spread>
struct Heteroscedastic : LossBase<T> {
  using V = Vec<T>;
  static constexpr int kOutputs = 2;
  static constexpr double kCost = 0.3;
  V min_variance, beta, constant;
  bool has_min_variance, has_beta;

  explicit Heteroscedastic(const double* options)
      : min_variance(options[0]),
        beta(options[1]),
        constant(options[2]),
        has_min_variance(options[0] > 0),
        has_beta(options[1] != 0) {}

  static bool is_plain(const double* options) {
    return (options[0] > 0) == Spread::kClamps && options[1] == 0;
  }
  FL_INLINE void make_plain() {
    has_min_variance = Spread::kClamps, has_beta = false;
    if (!has_min_variance) min_variance = 0;
  }

  FL_INLINE Mask<T> invalid(V spread) const { return Spread::invalid(spread, min_variance); }

  FL_INLINE Terms<T, 2> operator()(V y, V mean, V spread) const {
    const V residual = mean - y;
    const Standardised<T> s =
        has_min_variance ? floored(residual, spread) : Spread::exact(residual, spread);
    Terms<T, 2> terms = {.value = fma(0.5, s.log_variance + s.z_squared, constant),
                         .grad = {s.pull, fma(-0.5, s.z_squared, 0.5) * s.slope},
                         .curvature = {s.precision, 0.5 * s.slope * s.slope}};
    if (has_beta) {
      const ScaledExp<T> factor(beta * s.log_variance);
      for (V& grad : terms.grad) grad = factor.times(grad);
      for (V& curvature : terms.curvature) curvature = factor.times(curvature);
    }
    return terms;
  }

  FL_INLINE Standardised<T> floored(V residual, V spread) const {
    const Dual<T> variance = Spread::variance(spread, min_variance);
    const Standardised<T> s = from_variance(residual, variance);
    // Where the variance overflows, the minimum is lost in rounding anyway.
    const Mask<T> huge = variance.value > std::numeric_limits<Scalar<T>>::max() / 4;
    return any(huge) ? select(huge, Spread::exact(residual, spread), s) : s;
  }
};

}  // namespace fusedloss
