// Gamma with mean exp(eta) and shape k. With r = log y - eta and Stirling's remainder S,
//   nll = k (exp(r) - 1 - r) + log y + (log(2 pi) - log k) / 2 + S(k),
// in which nothing of size k log k is left to cancel.
#pragma once

#include "kernels/math/gamma.hpp"
#include "kernels/terms.hpp"

namespace fusedloss {

template <class T>
struct PositiveBase : LossBase<T> {
  static constexpr const char* kSupport = "finite and positive";
  using LossBase<T>::LossBase;
  static FL_INLINE Mask<T> unsupported(Vec<T> y) { return (y <= 0) | (y == kInf); }
};

template <class T>
struct Gamma : PositiveBase<T> {
  using V = Vec<T>;
  using Base = PositiveBase<T>;
  using Base::Base;
  static constexpr int kOutputs = 2;
  static constexpr double kCost = 1.0;
  static constexpr bool kNeedsDouble = true;

  struct Parameter {
    V log, value;
    Dual<T> remainder = stirling(value, log);
    static FL_INLINE Parameter fixed(double shape) { return {std::log(shape), shape}; }
  };

  // Within these bounds exp(r) and the shape are finite floats.
  static FL_INLINE Mask<T> needs_double(V y, V eta, V log_shape) {
    return (max(abs(eta), abs(log_shape)) > 40) | (y > 1e17);
  }

  static FL_INLINE Terms<T, 2> terms(V y, V eta, const Parameter& k) {
    const Log<T> log_y(y);
    const V r = -log_y.taken_from(eta);
    const ScaledExp<T> ratio = log_y.x_over_exp(eta);
    const V deviance = times_or_zero(ratio.remainder(r), k.value);
    return {
        .value = deviance + (log_y.value() + fma(-0.5, k.log, kHalfLog2Pi) + k.remainder.value),
        .grad = {-times_or_zero(ratio.minus_one(), k.value), deviance + (k.remainder.slope - 0.5)},
        .curvature = {k.value, rational<ShapeInformationFit>(1 / (1 + k.value))}};
  }

  FL_INLINE Terms<T, 2> operator()(V y, V eta, V log_shape) const {
    return terms(y, eta, {log_shape, exp(log_shape)});
  }
};

}  // namespace fusedloss
