// The continuous ranked probability score: the integral of (F(t) - [t >= y])^2, for the
// distribution function F. The curvature is the Hessian's expectation, 2 times the integral of F's
// slope squared.
#pragma once

#include "kernels/losses/location_scale/laws.hpp"
#include "kernels/losses/location_scale/scale.hpp"

namespace fusedloss {

template <class FamilyOfY>
struct RankedScore {
  using Family = FamilyOfY;
  using Law = typename Family::Law;
  static constexpr Support kSupport = kAnyReal;
  static constexpr int kTargets = 1;
  static constexpr double kCost = 0.95;

  template <class T>
  static FL_INLINE Terms<T, 2> terms(Vec<T> y, Vec<T> location, const Scale<T>& scale) {
    const Vec<T> residual = location - y, z = residual / scale.value;
    const Distance<T> d = Law::distance(z);
    const Vec<T> by_scale = scale.value * d.rest, mixed = -times_or_zero(d.bend, z);
    return {
        .value = fma(residual, d.slope, by_scale),
        .grad = {d.slope, by_scale},
        .curvature = {Law::kScoreCurvature[0] / scale.value, Law::kScoreCurvature[1] * scale.value},
        .hessian = {d.bend / scale.value, mixed, by_scale - times_or_zero(mixed, residual)}};
  }
};

// The score is of y and not of its logarithm, so this one has a form of its own. With the scale s,
// z = (log y - location) / s and the normal distribution function N, it is
//   y (2 N(z) - 1) - 2 mean (N(z - s) - N(-s / sqrt 2)).
// That difference is of two tails for a large s, and of two central intervals for a small one.
template <>
struct RankedScore<LogNormalFamily> {
  using Family = LogNormalFamily;
  static constexpr Support kSupport = kPositive;
  static constexpr int kTargets = 1;
  static constexpr double kCost = 2.0;

  template <class T>
  static FL_INLINE Terms<T, 2> terms(Vec<T> y, Vec<T> location, const Scale<T>& scale) {
    using V = Vec<T>;
    const V s = scale.value, variance = s * s, z = -Log<T>(y).taken_from(location) / s,
            moved = z - s;
    const NormalTails<T> own(abs(z)), shifted(abs(moved)),
        constant(s * (1 / kRoot2), -0.25 * variance);
    const V bell = y * own.bell(), middle = PlainExp<T>(fma(0.25, variance, location)).value();
    const V mean = middle / constant.bell();
    // mean shifted.bell() is `bell`, and mean constant.bell() is `middle`, but those stay in range.
    const V tail = bell * shifted.outside_over_bell();
    const V by_tails =
        select(moved < 0, tail, fma(2, mean, -tail)) - middle * constant.outside_over_bell();
    const V by_centres =
        mean * (select(moved < 0, -shifted.inside(), shifted.inside()) + constant.inside());
    const V pull = select(s < 1, by_centres, by_tails);

    const V at_y = kHazardAtZero * bell, overlap = kInverseRootPi * middle;
    const V by_scale = s * fma(-s, pull, at_y - overlap), z_at_y = times_or_zero(at_y, z);
    const V pull_by_scale = fma(variance, pull, s * (overlap - at_y)) - z_at_y;
    const V rest = times_or_zero(z_at_y, z) - s * fma(0.5 * s, overlap, pull + pull_by_scale);
    return {.value = fma(y, select(z < 0, -own.inside(), own.inside()), -pull),
            .grad = {-pull, by_scale},
            .curvature = {overlap / s, s * overlap * fma(0.25, variance, 0.5)},
            .hessian = {at_y / s - pull, -pull_by_scale, fma(s, rest, by_scale)}};
  }
};

}  // namespace fusedloss
