// Poisson counts with mean exp(eta): nll = exp(eta) - y eta + log y!
// Those terms cancel for large y. With r = eta - log y, the same value is
//   y (exp(r) - 1 - r) + (log y! - y log y + y),
// where both parts are positive. Below y = 1 the textbook form is the accurate one.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/gamma.hpp"

namespace fusedloss {

template <class T>
struct Poisson : ElementwiseLoss {
  using V = Vec<T>;
  static constexpr std::array kOutputs = {"log_mean"};
  static constexpr Support kSupport = kNonNegative;
  static constexpr double kCost = 0.6;

  FL_INLINE Terms<T, 1> operator()(V y, V eta) const {
    const Mask<T> small = y < 1;
    const V count = max(y, 1);
    const NormalLog<T> log_count(count);
    const V r = log_count.taken_from(eta);
    const ScaledExp<T> ratio = log_count.exp_over_x(eta);
    const V mean = ratio.times(count);

    V textbook = mean;
    if (any(small & (y > 0))) {
      textbook += log_factorial_of_fraction(y) - times_or_zero(y, min(eta, ratio.kLimit));
    }
    const V deviance = fma(y, ratio.remainder(r), count_term(count, log_count.value()));
    return {.value = select(small, textbook, deviance),
            .grad = {select(small, mean - y, y * ratio.minus_one())},
            .curvature = {mean},
            .hessian = {mean}};
  }
};

}  // namespace fusedloss
