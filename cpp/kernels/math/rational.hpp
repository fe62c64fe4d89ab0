// Evaluates the fits of coefficients.hpp.
#pragma once

#include "kernels/math/coefficients.hpp"
#include "kernels/vec.hpp"

namespace fusedloss {

// Horner's rule. With few registers to interleave, a long polynomial runs as its even and odd
// halves, to halve the latency.
template <class T, int N>
FL_INLINE Vec<T> polynomial(const double (&c)[N], Vec<T> x) {
  const auto horner = [&](int last, int step, Vec<T> at) FL_ALWAYS {
    Vec<T> sum = c[last];
    FL_UNROLL for (int i = last - step; i >= 0; i -= step) sum = fma(sum, at, c[i]);
    return sum;
  };
  if constexpr (N < 9 || kRegisters<T> >= 4) return horner(N - 1, 1, x);
  return fma(horner(N - 1 - N % 2, 2, x * x), x, horner(N - 2 + N % 2, 2, x * x));
}

template <template <class> class Fit, class T>
FL_INLINE Vec<T> rational(Vec<T> x) {
  const Vec<T> top = polynomial(Fit<Scalar<T>>::top, x);
  return std::size(Fit<Scalar<T>>::bottom) == 1 ? top : top / polynomial(Fit<Scalar<T>>::bottom, x);
}

// log 2 in two parts. The first is short, so that its product with any exponent is exact.
template <class T>
constexpr double kLog2High = kIsFloat<T> ? 0x1.62ep-1 : 0x1.62e42feep-1;
template <class T>
constexpr double kLog2Low = kIsFloat<T> ? 3.1946184945309415e-05 : 1.9082149292705877e-10;
constexpr double kLog2 = 0.6931471805599453;
constexpr double kHalfLog2Pi = 0.9189385332046728;

}  // namespace fusedloss
