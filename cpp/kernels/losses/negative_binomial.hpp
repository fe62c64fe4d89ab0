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

  // B = y - n (digamma(y + n) - digamma(n)) for y in (0, 2), and its slope in log n. It is
  // y (y - 1) times the sum of n / (x (x + 1) (x + y)) over x = n, n + 1, ..., whose tail from x on
  // is the factorial series n (2 - y)_j / ((j + 2) (x)_(j + 2)). No term is negative.
  static FL_INLINE Dual<T> digamma_gap(V y, V n) {
    constexpr int kTerms = kIsFloat<T> ? 12 : 26;
    const V far = n + kTerms;
    V term = n / far / (far + 1), log_slope = kTerms / far - n / (far + 1), sum = 0, slope = 0;
    _Pragma("GCC unroll 1") for (int j = 2; j < kTerms + 2; ++j) {
      const V part = term * (1.0 / j), inverse = 1 / (far + j);
      sum += part;
      slope = fma(part, log_slope, slope);
      term *= (j - y) * inverse;
      log_slope -= n * inverse;
    }
    _Pragma("GCC unroll 1") for (int k = kTerms - 1; k >= 0; --k) {
      const V x = n + k, over_x = 1 / x, over_rest = 1 / ((x + 1) * (x + y));
      const V part = n * over_x * over_rest;
      sum += part;
      slope = fma(part, k * over_x - n * over_rest * (2 * x + 1 + y), slope);
    }
    return {y * (y - 1) * sum, y * (y - 1) * slope};
  }

  // The gradient of the log size and its slope. For a small mean they vanish at a count of 0 and of
  // 1, where the saddle-point form would cancel. Here they are those of 0, less y m / (n + m), plus
  // B.
  [[gnu::noinline, gnu::pure]] static Dual<T> of_small_count(V y, V m, V n) {
    const V inverse = 1 / (n + m), of_mean = m * inverse, of_size = n * inverse;
    const V at_zero = n * ModerateLog<T>(of_size, -of_mean).taken_from(-of_mean);
    const Mask<T> is_fraction = (y > 0) & (y < 2) & (y != 1);
    const Dual<T> gap = any(is_fraction) ? digamma_gap(y, n) : Dual<T>{0, 0};
    return {at_zero - y * of_mean + gap.value, at_zero + (y - m) * of_mean * of_size + gap.slope};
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
    const V by_gammas = size.remainder.slope - fma(n, s.slope, 0.5 * y) * share;
    V size_grad = size_deviance + keep(seen, by_gammas);
    const V of_mean = m * inverse, of_size = n * share;
    const V trigammas = shape_information(n) - shape_information(total) * of_size * of_size;
    V size_bend = size_grad + keep(seen, trigammas) - excess * (excess * share);
    if (const Mask<T> small = seen & (y < select(m < 0.5, V(1.5), V(0.25))); any(small)) {
      const Dual<T> own = of_small_count(y, m, n);
      size_grad = select(small, own.value + times_or_zero(above, n), size_grad);
      size_bend = select(small, own.slope + times_or_zero(above, n), size_bend);
    }
    // The Fisher information for the size is an infinite sum, so the squared gradient stands in.
    return {.value = size_deviance + select(seen, rest, -excess),
            .grad = {-excess, size_grad},
            .curvature = {of_mean * n, size_grad * size_grad},
            .hessian = {ratio * n * of_mean, -excess * of_mean, size_bend}};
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
