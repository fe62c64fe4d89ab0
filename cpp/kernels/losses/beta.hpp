// A beta distribution with mean m = expit(x) and concentration c, so with the shapes a = c m and
// b = c n, where n = 1 - m. With Stirling's remainder S and g(t) = t - 1 - log t,
//   nll = c (m g(y / m) + n g((1 - y) / n)) + log(y (1 - y) / sqrt(c m n / (2 pi)))
//         + S(a) + S(b) - S(c),
// in which nothing of size c is left to cancel. It is mirrored so that m is the smaller share.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/gamma.hpp"

namespace fusedloss {

template <class T>
struct Beta : ElementwiseLoss {
  using V = Vec<T>;
  using Parameter = GammaArgument<T>;
  FL_OPTIONS(FixedOptions, concentration);
  static constexpr std::array kOutputs = {"logit_mean", "log_concentration"};
  static constexpr Support kSupport = {.rule = "be between 0 and 1, and neither of them",
                                       .low = 0,
                                       .high = 1,
                                       .low_open = true,
                                       .high_open = true};
  static constexpr double kCost = 2.0;
  // Within exp(+-300), the shapes fit a double. Below it, the loss is linear in their logarithms.
  static constexpr double kLimit = 300;

  // Past exp(10), rounding the mean to a float would cost the value over a hundred ulps.
  static FL_INLINE Mask<T> needs_double(V y, V x, V log_c) {
    return (max(abs(x), -log_c) > 30) | (log_c > 10) | (y < 1e-30);
  }

  static FL_INLINE Terms<T, 2> terms(V given, V x, const Parameter& c) {
    const Mask<T> mirrored = x > 0;
    const V y = select(mirrored, 1 - given, given), rest = select(mirrored, given, 1 - given);
    const V size = min(abs(x), kLimit), e = exp_nonpositive(-size), over_n = 1 + e;
    const V n = 1 / over_n, m = e * n, over_m = over_n / e, log_n = -log1p_of_fraction(e),
            log_m = log_n - size;
    const V own = (y - m) * over_m, other = (m - y) * over_n;
    const Log<T> own_log(y * over_m, own), other_log(rest * over_n, other);
    const V deviance = c.value * fma(m, own_log.taken_from(own), n * other_log.taken_from(other));

    const V a = c.value * m, b = c.value * n;
    const Dual<T> of_a = stirling(a, c.log + log_m), of_b = stirling(b, c.log + log_n);
    V logs = own_log.value() + other_log.value() + fma(0.5, log_m + log_n - c.log, kHalfLog2Pi);
    if constexpr (!kIsFloat<T>) logs += max(abs(x) - kLimit, 0);
    const V by_x = fma(a * n, other_log.value() - own_log.value(),
                       fma(n, of_a.slope - 0.5, m * (0.5 - of_b.slope)));
    const V by_c = deviance + (of_a.slope + (of_b.slope - c.remainder.slope) - 0.5);

    const V in_a = shape_information(a), in_b = shape_information(b);
    const V of_x = fma(n * n, in_a, fma(m * m, in_b, a * n));
    const V of_c = in_a + (in_b - shape_information(c.value));
    const V of_both = fma(n, in_a, -m * in_b) + by_x;
    return {.value = deviance + logs + (of_a.value + (of_b.value - c.remainder.value)),
            .grad = {select(mirrored, -by_x, by_x), by_c},
            .curvature = {of_x, of_c},
            .hessian = {fma(n - m, by_x, of_x), select(mirrored, -of_both, of_both), of_c + by_c}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V x, V log_c) const {
    const V held = kIsFloat<T> ? log_c : clamp(log_c, -kLimit, 2 * kLimit);
    Terms<T, 2> result = terms(y, x, {held, PlainExp<T>(held).value()});
    if constexpr (!kIsFloat<T>) result.value += max(-kLimit - log_c, 0);
    return result;
  }
};

}  // namespace fusedloss
