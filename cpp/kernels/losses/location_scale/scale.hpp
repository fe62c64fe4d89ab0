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

  static FL_INLINE Scale fixed(double scale) { return {std::log(scale), scale, 1 / scale}; }
  static FL_INLINE Scale from_log(Vec<T> log) {
    const Vec<T> held = kIsFloat<T> ? log : clamp(log, -700, 700);
    return {log, PlainExp<T>(held).value(), PlainExp<T>(-held).value()};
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
      const Mask<T> extreme = (scale.log > 35) | (scale.log < (Family::kOfLogs ? -4 : -35));
      terms.value += keep(extreme, kNaN);
    }
    return terms;
  }

  FL_INLINE Terms<T, 2> operator()(auto y, V location, V x) const {
    return in_output(terms(y, location, Scale<T>::from_log(Family::kSign * x)), Family::kSign, 0);
  }
};

// With the first two derivatives of its logarithm.
template <class T>
struct LogScale {
  Scale<T> scale;
  Vec<T> slope, bend;
};

constexpr double kExpLink = 0, kIdentityLink = 1, kSoftplusLink = 2;

// Where variance = link(x)^power + least, for a power of 1 or 2.
template <class T>
[[gnu::noinline]] LogScale<T> log_scale_of(Vec<T> x, double link, double power, double least) {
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
  const Vec<T> variance = v.value + least, root = sqrt(variance), inverse = 1 / root;
  const Vec<T> half_precision = 0.5 * inverse * inverse, slope = v.slope * half_precision;
  return {{log(root), root, inverse}, slope, fma(bend, half_precision, -2 * slope * slope)};
}

// The second output is any of a Gaussian's spreads.
template <class T, class Score>
struct AnySpread : LogScaled<T, Score> {
  using V = Vec<T>;
  FL_OPTIONS(Options, link, power, min_variance);
  static constexpr const char* kOutputRule = "give a positive variance";
  Options options;

  explicit AnySpread(Options options) : options(options) {}

  bool is_plain() const { return options.link == kExpLink && options.min_variance == 0; }
  FL_INLINE void make_plain() {
    options.link = kExpLink;
    options.min_variance = 0;
  }

  FL_INLINE Mask<T> invalid(V x) const {
    const V least = options.min_variance;
    if (options.link != kIdentityLink) return LogSpread<1>::invalid(x, least);
    return options.power == 1 ? PlainSpread<1>::invalid(x, least)
                              : PlainSpread<2>::invalid(x, least);
  }

  FL_INLINE Terms<T, 2> operator()(auto y, V location, V x) const {
    LogScale<T> s;
    if (is_plain()) {
      s = {Scale<T>::from_log(0.5 * options.power * x), 0.5 * options.power, 0};
    } else {
      s = log_scale_of(x, options.link, options.power, options.min_variance);
    }
    return in_output(this->terms(y, location, s.scale), s.slope, s.bend);
  }
};

}  // namespace fusedloss
