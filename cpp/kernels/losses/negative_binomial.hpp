// Negative binomial counts with mean m = exp(eta) and size n. With N = y + n, g(a) = a - log(1 + a)
// and Stirling's remainder S, the saddle-point form is
//   nll = n g(a) + y g(b) + log(N / n) / 2 + S(n) - S(N) + (log y! - y log y + y),
//   a = (y - m) / (n + m),   b = -a n / y.
// Every part is positive, so huge counts and the Poisson limit keep their digits.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/gamma.hpp"

namespace fusedloss {

template <class T>
struct NegativeBinomial : ElementwiseLoss {
  using V = Vec<T>;
  using Parameter = GammaArgument<T>;
  FL_OPTIONS(FixedOptions, size);
  static constexpr std::array kOutputs = {"log_mean", "log_size"};
  static constexpr Support kSupport = kNonNegative;
  static constexpr double kCost = 2.0;
  // Within exp(+-300), ratios of m and n fit a double. Past it the loss is linear in eta and log n.
  static constexpr double kLimit = 300;

  static FL_INLINE Mask<T> needs_double(V y, V eta, V log_size) {
    return (max(abs(eta), abs(log_size)) > 25) | (y > 1e11) | ((y > 0) & (y < 1e-11));
  }

  // The size's gradient has n (log(N / n) - digamma(N) + digamma(n)). Under this count Stirling's
  // two slopes would cancel, so it is the integral of trigamma(1 + t) from n to N, by Gauss's five
  // points.
  static constexpr double kSlight = 0.0625;
  [[gnu::noinline]] static V of_slight_count(V y, V n) {
    constexpr double kPlaces[] = {0.046910077030668004, 0.23076534494715845, 0.5,
                                  0.76923465505284155, 0.95308992296933200};
    constexpr double kWeights[] = {0.11846344252809454, 0.23931433524968324, 0.28444444444444444,
                                   0.23931433524968324, 0.11846344252809454};
    V mean = 0;  // of n (trigamma(x) - 1 / x)
    _Pragma("GCC unroll 1") for (int k = 0; k < 5; ++k) {
      const V x = fma(y, kPlaces[k], 1 + n);
      mean += kWeights[k] * shape_information(x) * (n / x) / x;
    }
    const V total = y + n;
    return n * log1p(y / n / (1 + total)) - y / total - y * mean;
  }

  static FL_INLINE Terms<T, 2> terms(V y, V eta, const Parameter& size) {
    const Mask<T> seen = y != 0;
    V below = 0, above = 0;
    if constexpr (!kIsFloat<T>) {
      below = keep(seen, max(-kLimit - eta, 0));
      above = max(eta - (kLimit + 50), 0);
      eta = clamp(eta, select(seen, -kLimit, -kInf), kLimit + 50);
    }
    const V n = size.value, m = ModerateExp<T>(eta).value(), total = y + n, inverse = 1 / (n + m);
    const V a = (y - m) * inverse, ratio = total * inverse, excess = n * a;
    const V size_deviance = n * ModerateLog<T>(ratio, a).taken_from(a) + times_or_zero(above, n);

    const V count = select(seen, y, 1), per_count = 1 / count, b = -excess * per_count;
    const V count_deviance = y * (ModerateLog<T>(ratio * m * per_count, b).taken_from(b) + below);
    const V per_size = y / n, growth = ModerateLog<T>(1 + per_size, per_size).value();
    const V log_y = ModerateLog<T>(count).value();
    const Dual<T> s = stirling(total, size.log + growth);
    V factorial = count_term(count, log_y);
    if (any(count < 1)) {
      factorial = select(count < 1, fma(y, 1 - log_y, log_factorial_of_fraction(y)), factorial);
    }
    const V rest = count_deviance + fma(0.5, growth, size.remainder.value - s.value) + factorial;

    const V share = 1 / total;
    V by_gammas = size.remainder.slope - fma(n, s.slope, 0.5 * y) * share;
    if (const Mask<T> slight = count < kSlight; any(slight)) [[unlikely]] {
      by_gammas = select(slight, of_slight_count(y, n), by_gammas);
    }
    const V size_grad = size_deviance + keep(seen, by_gammas);
    const V of_mean = m * inverse, of_size = n * share;
    const V trigammas = shape_information(n) - shape_information(total) * of_size * of_size;
    // The Fisher information for the size is an infinite sum, so the squared gradient stands in.
    return {.value = size_deviance + select(seen, rest, -excess),
            .grad = {-excess, size_grad},
            .curvature = {of_mean * n, size_grad * size_grad},
            .hessian = {ratio * n * of_mean, -excess * of_mean,
                        size_grad + keep(seen, trigammas) - excess * (excess * share)}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V eta, V log_size) const {
    if constexpr (kIsFloat<T>) return terms(y, eta, {log_size, ModerateExp<T>(log_size).value()});
    const V held = clamp(log_size, -kLimit, kLimit);
    Terms<T, 2> result = terms(y, eta, {held, exp(held)});
    result.value += keep(y != 0, max(-kLimit - log_size, 0));
    return result;
  }
};

}  // namespace fusedloss
