// Losses of a location and a scale. A `Score` has the mathematics, with
//
//   terms(target, location, Scale)   Terms in the location and the log scale; static
//   Family                           as laws.hpp describes
//   kSupport, kTargets, kCost        as a loss has them
//
// and the classes here turn it into a loss, for each way in which an output gives the scale.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/losses/spreads.hpp"

namespace fusedloss {

template <class T>
struct Scale {
  Vec<T> log, value, inverse;
  Mask<T> is_extreme = abs(log) > 35;  // for a float

  static FL_INLINE Scale fixed(double scale) { return {std::log(scale), scale, 1 / scale}; }
  static FL_INLINE Scale from_log(Vec<T> log) {
    const Vec<T> held = kIsFloat<T> ? log : clamp(log, -700, 700);
    return {log, PlainExp<T>(held).value(), PlainExp<T>(-held).value()};
  }
  static FL_INLINE Scale from_value(Vec<T> x) {
    return {fusedloss::log(x), x, 1 / x, (x < 1e-15) | (x > 1e15)};
  }
};

// From derivatives in the log scale to those in an output, given the log scale's own two.
template <class T>
FL_INLINE Terms<T, 2> in_output(const Terms<T, 2>& t, Like<T> slope, Like<T> bend) {
  return {.value = t.value,
          .grad = {t.grad[0], t.grad[1] * slope},
          .curvature = {t.curvature[0], t.curvature[1] * slope * slope},
          .hessian = {t.hessian[0], t.hessian[1] * slope,
                      fma(t.hessian[2] * slope, slope, times_or_zero(bend, t.grad[1]))}};
}

// The second output is the log scale, or its negative.
template <class T, class Score>
struct LogScaled : ElementwiseLoss {
  using V = Vec<T>;
  using Family = typename Score::Family;
  using Parameter = Scale<T>;
  FL_OPTIONS(FixedOptions, scale);
  static constexpr std::array kOutputs = {"location", "spread"};
  static constexpr Support kSupport = Score::kSupport;
  static constexpr int kTargets = Score::kTargets;
  static constexpr double kCost = Score::kCost;

  static FL_INLINE auto invalid_target(auto y) { return Score::invalid_target(y); }

  static FL_INLINE Terms<T, 2> terms(auto y, V location, const Scale<T>& scale) {
    Terms<T, 2> terms = Score::terms(y, location, scale);
    if constexpr (kIsFloat<T>) {
      // A NaN has the block done again in double. Under a small scale, rounding log y would show.
      const Mask<T> extreme =
          Family::kOfLogs ? scale.is_extreme | (scale.log < -4) : scale.is_extreme;
      terms.value += keep(extreme, kNaN);
    }
    return terms;
  }

  FL_INLINE Terms<T, 2> operator()(auto y, V location, V x) const {
    return in_output(terms(y, location, Scale<T>::from_log(Family::kSign * x)), Family::kSign, 0);
  }
};

template <class T>
struct Variance {
  Vec<T> value, slope, bend;
};

constexpr double kExpLink = 0, kIdentityLink = 1, kSoftplusLink = 2;

// Where variance = link(x)^power + least, for a power of 1 or 2.
template <class T>
FL_INLINE Variance<T> variance_of(Vec<T> x, double link, double power, double least) {
  Dual<T> v = {x, 1};
  Vec<T> bend = 0;
  if (link == kExpLink) {
    v.value = v.slope = bend = PlainExp<T>(x).value();
  } else if (link == kSoftplusLink) {
    v = softplus(x);
    bend = v.slope * (1 - v.slope);
  }
  if (power == 2) {
    bend = 2 * fma(v.slope, v.slope, v.value * bend);
    v = {v.value * v.value, 2 * v.value * v.slope};
  }
  return {v.value + least, v.slope, bend};
}

// A scale, and the two derivatives of its logarithm in an output.
template <class T>
struct LinkedScale {
  Scale<T> scale;
  Vec<T> slope, bend;

  static FL_INLINE LinkedScale of_logarithm(Vec<T> x, double power) {
    return {Scale<T>::from_log(0.5 * power * x), 0.5 * power, 0};
  }
  static FL_INLINE LinkedScale of_std(Vec<T> x) {
    const Scale<T> scale = Scale<T>::from_value(abs(x));
    return {scale, copysign(scale.inverse, x), -scale.inverse * scale.inverse};
  }
  FL_INLINE void take(Mask<T> where, const LinkedScale& other) {
    scale.log = select(where, other.scale.log, scale.log);
    scale.value = select(where, other.scale.value, scale.value);
    scale.inverse = select(where, other.scale.inverse, scale.inverse);
    slope = select(where, other.slope, slope);
    bend = select(where, other.bend, bend);
  }
};

// For any link and minimum.
template <class T>
[[gnu::noinline]] LinkedScale<T> through_variance(Vec<T> x, double link, double power,
                                                  double least) {
  const Variance<T> v = variance_of(x, link, power, least);
  const Scale<T> scale = Scale<T>::from_value(sqrt(v.value));
  const Vec<T> half_precision = 0.5 * scale.inverse * scale.inverse,
               slope = v.slope * half_precision;
  LinkedScale<T> linked = {scale, slope, fma(v.bend, half_precision, -2 * slope * slope)};
  if constexpr (!kIsFloat<T>) {
    // Where the variance leaves the range, the minimum is lost and softplus is exp or the identity.
    const Mask<T> huge = v.value > 1e300, tiny = v.value < (least == 0 ? 1e-300 : 0);
    if (link == kExpLink && any(huge)) linked.take(huge, LinkedScale<T>::of_logarithm(x, power));
    if (link != kExpLink && power == 2 && any(huge)) linked.take(huge, LinkedScale<T>::of_std(x));
    if (link == kSoftplusLink && any(tiny))
      linked.take(tiny, LinkedScale<T>::of_logarithm(x, power));
  }
  return linked;
}

// The second output is any of a Gaussian's spreads.
template <class T, class Score>
struct AnySpread : LogScaled<T, Score> {
  using V = Vec<T>;
  FL_OPTIONS(Options, link, power, min_variance);
  static constexpr const char* kOutputRule = "give a positive variance";
  Options options;

  explicit AnySpread(Options options) : options(options) {}

  bool is_logarithm() const { return options.link == kExpLink && options.min_variance == 0; }

  FL_INLINE Mask<T> invalid(V x) const {
    const V least = options.min_variance;
    if (options.link != kIdentityLink) return LogSpread<1>::invalid(x, least);
    return options.power == 1 ? PlainSpread<1>::invalid(x, least)
                              : PlainSpread<2>::invalid(x, least);
  }

  FL_INLINE Terms<T, 2> operator()(auto y, V location, V x) const {
    const auto [link, power, least] = options;
    const bool is_std = link == kIdentityLink && power == 2 && least == 0;
    const LinkedScale<T> linked = is_logarithm() ? LinkedScale<T>::of_logarithm(x, power)
                                  : is_std       ? LinkedScale<T>::of_std(x)
                                                 : through_variance(x, link, power, least);
    return in_output(this->terms(y, location, linked.scale), linked.slope, linked.bend);
  }
};

}  // namespace fusedloss
