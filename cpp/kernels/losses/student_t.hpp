// Student's t with scale s and v degrees of freedom. With t = ((location - y) / s)^2 / v,
//   nll = log s + log(2 pi) / 2 + H(v) + (v + 1) log(1 + t) / 2,
// where H is the half-step of lgamma, which vanishes in the Gaussian limit.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/gamma.hpp"

namespace fusedloss {

template <class T>
struct StudentT : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(FixedOptions, df);
  static constexpr std::array kOutputs = {"location", "log_scale", "log_df"};
  static constexpr double kCost = 0.9;

  struct Parameter {
    V log, value;
    Dual<T> h = half_step(value, log);
    static FL_INLINE Parameter fixed(double df) { return {std::log(df), df}; }
  };

  // Past 25, the square of t / (1 + t) underflows in float.
  static FL_INLINE Mask<T> needs_double(V, V, V log_scale, V log_df) {
    return (abs(log_scale) > kModerateExponent) | (abs(log_df) > 25);
  }

  static FL_INLINE Terms<T, 3> terms(V y, V location, V log_scale, const Parameter& df) {
    const V v = df.value, residual = location - y;
    const ModerateExp<T> inverse_scale(-log_scale);
    const V z = inverse_scale.times(residual), inverse = 1 / fma(z, z, v);
    // share = t / (1 + t), and excess = log(1 + t) - share, which is second order in t.
    V share = z * z * inverse, rest = v * inverse;
    V excess = NormalLog<T>(rest, -share).taken_from(-share);
    V pull = inverse_scale.times(z * inverse);
    V stiffness = inverse_scale.times(inverse_scale.times((rest - share) * inverse));
    // An outlier so far out that z^2 may overflow is handled in logarithms.
    if (const Mask<T> far = z * z > 1e20 * v; any(far)) {
      excess = select(far, 2 * (log(abs(residual)) - log_scale) - df.log - 1, excess);
      share = select(far, 1, share);
      pull = select(far, 1 / residual, pull);
      stiffness = select(far, -pull * pull, stiffness);
    }
    const V w = 1 / (1 + v), kurtosis = 1 / (3 + v);
    const V by_scale = fma(-v, share, rest);
    const V by_df = fma(0.5, fma(v, excess, -share), df.h.slope);
    const V df_information = w * w * rational<DfInformationFit>(w);
    // The part of H's second derivative that is not its slope.
    const V bend = fma(0.5 * (v - 3), w * kurtosis, df_information);
    return {.value = fma(fma(0.5, v, 0.5), excess + share, log_scale + (kHalfLog2Pi + df.h.value)),
            .grad = {(v + 1) * pull, by_scale, by_df},
            .curvature = {inverse_scale.times(inverse_scale.times((v + 1) * kurtosis)),
                          2 * v * kurtosis, df_information},
            .hessian = {(v + 1) * stiffness, -2 * rest * (v + 1) * pull, 2 * (v + 1) * share * rest,
                        -pull * by_scale, share * by_scale,
                        fma(0.5 * share, 1 + by_scale, by_df + bend)}};
  }

  FL_INLINE Terms<T, 3> operator()(V y, V location, V log_scale, V log_df) const {
    if constexpr (kIsFloat<T>) {
      return terms(y, location, log_scale, {log_df, ModerateExp<T>(log_df).value()});
    }
    // exp(600) degrees of freedom are Gaussian to the last bit.
    return terms(y, location, log_scale, {min(log_df, 600), exp(clamp(log_df, -600, 600))});
  }
};

}  // namespace fusedloss
