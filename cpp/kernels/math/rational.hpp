// Evaluates the fits of coefficients.hpp.
#pragma once

#include "kernels/math/coefficients.hpp"
#include "kernels/simd/vec.hpp"

namespace fusedloss {

// Horner's rule on every kStep-th coefficient, from number kFirst on.
template <const auto& kCoefficients, int kFirst, int kStep, class T>
FL_INLINE Vec<T> horner(const Vec<T>& x) {
  constexpr int kLater = (std::ssize(kCoefficients) - 1 - kFirst) / kStep;
  Vec<T> sum = kCoefficients[kFirst + kLater * kStep];
  [&]<int... k>(std::integer_sequence<int, k...>) FL_ALWAYS {
    ((sum = fma(sum, x, kCoefficients[kFirst + (kLater - 1 - k) * kStep])), ...);
  }(std::make_integer_sequence<int, kLater>());
  return sum;
}

// With few chains to interleave, or few registers to hold them, a long polynomial runs as its even
// and odd halves, to halve the latency.
template <const auto& kCoefficients, class T>
FL_INLINE Vec<T> polynomial(Vec<T> x) {
  constexpr bool kIsCramped = isa::kHasFma && isa::kRegisterFile <= 16;
  constexpr bool kHasChains = !kIsCramped && kRegisters<T> >= (isa::kHasFma ? 2 : 4);
  if constexpr (kHasChains || std::size(kCoefficients) < (kIsCramped ? 7 : 9)) {
    return horner<kCoefficients, 0, 1>(x);
  } else {
    return fma(horner<kCoefficients, 1, 2>(x * x), x, horner<kCoefficients, 0, 2>(x * x));
  }
}

template <template <class> class Fit, class T>
FL_INLINE Vec<T> rational(Vec<T> x) {
  using Coefficients = Fit<Scalar<T>>;
  if constexpr (std::size(Coefficients::bottom) == 1) {
    return polynomial<Coefficients::top>(x);
  } else {
    return polynomial<Coefficients::top>(x) / polynomial<Coefficients::bottom>(x);
  }
}

// log 2 in two parts. The first is short, so that its product with any exponent is exact.
template <class T>
constexpr double kLog2High = kIsFloat<T> ? 0x1.62ep-1 : 0x1.62e42feep-1;
template <class T>
constexpr double kLog2Low = kIsFloat<T> ? 3.1946184945309415e-05 : 1.9082149292705877e-10;
constexpr double kLog2 = 0.6931471805599453;
constexpr double kHalfLog2Pi = 0.9189385332046728;

}  // namespace fusedloss
