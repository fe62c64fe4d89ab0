// The gamma function, in the pieces that likelihoods need. Stirling's approximation takes out
// the terms that would cancel, and leaves the small remainder
//   S(x) = lgamma(x) - (x - 1/2) log x + x - log(2 pi) / 2.
#pragma once

#include <cmath>

#include "kernels/math/log.hpp"
#include "kernels/math/trigonometry.hpp"

namespace fusedloss {

// lgamma(1 + x) on [0, 1], with a small relative error at both of its zeros.
template <class T>
FL_INLINE Vec<T> log_factorial_of_fraction(Vec<T> x) {
  return x * (x - 1) * rational<LogFactorialFit>(x);
}

// S(x) and its derivative with respect to log x, for x >= 1.
template <class T>
FL_INLINE Dual<T> stirling(Vec<T> x) {
  const Vec<T> u = 1 / x;
  return {u * rational<StirlingFit>(u), -u * rational<StirlingSlopeFit>(u)};
}

// The same for any x >= 0, through S(x) = S(x + 1) + (x + 1/2) log(1 + 1/x) - 1. The caller's
// log x keeps it right where x has underflowed.
template <class T>
FL_INLINE Dual<T> stirling(Vec<T> x, Vec<T> log_x) {
  const Mask<T> small = x < 1;
  const Dual<T> s = stirling(x + keep(small, 1));
  if (!any(small)) return s;
  const Vec<T> step = log1p_of_fraction(x) - log_x;
  return {select(small, s.value + fma(x + 0.5, step, -1), s.value),
          select(small, fma(x, step, (fma(x, s.slope, -0.5) - x) / (1 + x)), s.slope)};
}

// A positive parameter whose gamma function a likelihood needs.
template <class T>
struct GammaArgument {
  Vec<T> log, value;
  Dual<T> remainder = stirling(value, log);
  static FL_INLINE GammaArgument fixed(double x) { return {std::log(x), x}; }
};

// x^2 trigamma(x) - x for x >= 0, which falls from 1 to 1/2.
template <class T>
FL_INLINE Vec<T> shape_information(Vec<T> x) {
  return rational<ShapeInformationFit>(1 / (1 + x));
}

// log y! - y log y + y for y >= 1: what a count adds to a deviance.
template <class T>
FL_INLINE Vec<T> count_term(Vec<T> y, Vec<T> log_y) {
  return fma(0.5, log_y, kHalfLog2Pi) + stirling(y).value;
}

// H(v) = lgamma(v / 2) - lgamma((v + 1) / 2) + log(v / 2) / 2, which falls like 1 / (4 v), and
// its derivative with respect to log v. Both are fitted as differences.
template <class T>
FL_INLINE Dual<T> half_step(Vec<T> v, Vec<T> log_v) {
  const Vec<T> w = 1 / (1 + v),
               log_share = select(v < 1e-20, log_v, NormalLog<T>(v * w, -w).value());
  return {fma(w, rational<HalfStepFit>(w), -0.5 * log_share), -w * rational<HalfStepSlopeFit>(w)};
}

// log |Gamma(x)| for any x.
template <class T>
FL_INLINE Vec<T> lgamma(Vec<T> signed_x) {
  const Vec<T> x = abs(signed_x);
  // Below 3 Stirling's terms cancel, so step to [1, 2] instead.
  const Vec<T> whole = keep(x >= 1, 1) + keep(x >= 2, 1);
  const Vec<T> log_x = log(select((x >= 2) & (x < 3), x - 1, x));
  Vec<T> result = fma(x - 0.5, log_x - 1, kHalfLog2Pi - 0.5) + stirling(x).value;
  if (any(x < 3)) {
    const Vec<T> stepped = keep(x >= 2, log_x) - keep(x < 1, log_x);
    result = select(x < 3, log_factorial_of_fraction(x - whole) + stepped, result);
  }
  if (!any(signed_x < 0)) return result;
  const Vec<T> reflected = -log(abs(small_sine(kPi * (x - rint(x)))) / kPi) - log(x) - result;
  return select(signed_x < 0, select(x == rint(x), kInf, reflected), result);
}

template <class T>
FL_INLINE Vec<T> digamma(Vec<T> signed_x) {
  const Vec<T> x = abs(signed_x), log_x = log(x);
  const Vec<T> result = select(x == 0, -kInf, log_x + (stirling(x, log_x).slope - 0.5) / x);
  if (!any(signed_x < 0)) return result;
  const Vec<T> turn = x - rint(x);
  const Vec<T> cotangent = small_sine(kPi * (0.5 - abs(turn))) / small_sine(kPi * turn);
  return select(signed_x < 0, result + 1 / x + kPi * cotangent, result);
}

template <class T>
FL_INLINE Vec<T> trigamma(Vec<T> signed_x) {
  const Vec<T> x = select(signed_x < 0, 1 - signed_x, signed_x), inverse = 1 / x;
  const Vec<T> result = inverse * fma(shape_information(x), inverse, 1);
  if (!any(signed_x < 0)) return result;
  const Vec<T> cosecant = kPi / small_sine(kPi * (signed_x - rint(signed_x)));
  return select(signed_x < 0, cosecant * cosecant - result, result);
}

// log |B(a, b)|. For positive arguments, Stirling's form leaves nothing of size a log a to cancel.
template <class T>
FL_INLINE Vec<T> log_beta(Vec<T> a, Vec<T> b) {
  const Vec<T> small = select(a < b, a, b), large = select(a < b, b, a), sum = a + b;
  const Vec<T> log_small = log(small), log_sum = log(sum), growth = log1p(small / large);
  const Vec<T> share = small / sum;
  const Vec<T> log_share = select(share < 1e-30, log_small - log_sum, log(share));
  const Vec<T> remainders =
      stirling(small, log_small).value +
      (stirling(large, log_sum - growth).value - stirling(sum, log_sum).value);
  const Vec<T> result = fma(small, log_share, (0.5 - large) * growth) +
                        (fma(-0.5, log_small, kHalfLog2Pi) + remainders);
  const Mask<T> is_usual = (small > 0) & (sum < kInf);
  if (!any(!is_usual)) return result;
  const auto out_of_line = [](Vec<T> x) __attribute__((noinline)) { return lgamma(x); };
  const Vec<T> plain = out_of_line(a) + out_of_line(b) - out_of_line(sum);
  const Vec<T> at_poles = select(sum == sum, kInf, kNaN);
  const Vec<T> unusual =
      select((small > 0) & (large > 0), -kInf, select(plain == plain, plain, at_poles));
  return select(is_usual, result, unusual);
}

// digamma(a + b) - digamma(a), which keeps its digits for an a far above b.
template <class T>
FL_INLINE Vec<T> digamma_step(Vec<T> a, Vec<T> b) {
  const Vec<T> sum = a + b, log_a = log(a), growth = log1p(b / a);
  const Vec<T> slopes = stirling(sum, log_a + growth).slope / sum - stirling(a, log_a).slope / a;
  Vec<T> result = growth + fma(0.5 / a, b / sum, slopes);
  // The slopes cancel over a short step, so that is trigamma's integral by Gauss's two points.
  const Mask<T> is_short = b < 1e-4 * a;
  if (any(is_short)) {
    const auto at = [&](double share)
                        __attribute__((noinline)) { return trigamma(fma(b, share, a)); };
    result = select(is_short, 0.5 * b * (at(0.21132486540518712) + at(0.7886751345948129)), result);
  }
  const Mask<T> is_usual = (b > 0) & (is_short | ((a > 1e-10) & (sum < 1e25 * a)));
  if (!any(!is_usual)) return result;
  const auto out_of_line = [](Vec<T> x) __attribute__((noinline)) { return digamma(x); };
  return select(is_usual, result, out_of_line(sum) - out_of_line(a));
}

}  // namespace fusedloss
