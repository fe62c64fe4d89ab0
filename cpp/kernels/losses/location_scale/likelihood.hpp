// The negative log-likelihood of a value that is known, and of one that is known to lie between two
// bounds. Both are first found for z = (y - location) / scale, with the location in scales.
#pragma once

#include "kernels/losses/location_scale/laws.hpp"
#include "kernels/losses/location_scale/scale.hpp"

namespace fusedloss {

// A target as its family sees it.
template <class T>
struct Standard {
  Vec<T> z;
  Vec<T> log_stretch;  // log dy/dz
};

template <class Family, class T>
FL_INLINE Standard<T> standardised(Vec<T> y, Vec<T> location, const Scale<T>& scale) {
  if constexpr (Family::kOfLogs) {
    const Log<T> log_y(y);
    return {-log_y.taken_from(location) * scale.inverse, scale.log + log_y.value()};
  } else {
    return {(y - location) * scale.inverse, scale.log};
  }
}

template <class T>
FL_INLINE Terms<T, 2> in_units(const Terms<T, 2>& t, Vec<T> inverse) {
  return {.value = t.value,
          .grad = {t.grad[0] * inverse, t.grad[1]},
          .curvature = {t.curvature[0] * inverse * inverse, t.curvature[1]},
          .hessian = {t.hessian[0] * inverse * inverse, t.hessian[1] * inverse, t.hessian[2]}};
}

template <class Law, class T>
FL_INLINE Terms<T, 2> at_point(Standard<T> y) {
  const Density<T> d = Law::density(y.z);
  const Vec<T> mixed = fma(y.z, d.bend, d.slope);
  return {.value = d.nll + y.log_stretch,
          .grad = {-d.slope, fma(-y.z, d.slope, 1)},
          .curvature = {Law::kInformation[0], Law::kInformation[1]},
          .hessian = {d.bend, mixed, y.z * mixed}};
}

// Each derivative is a difference between the two ends, which would cancel for a narrow interval.
// So it is written as the near end's term times a difference of densities, plus the far end's
// density times a difference of terms. One copy serves all the loops, which keeps the build short.
template <class Law, class T>
[[gnu::noinline]] FL_FLATTEN Terms<T, 2> within(Law, const Span<T>& z) {
  using V = Vec<T>;
  const Mass<T> m = Law::mass(z);
  const Ends<T>& ends = m.ends;
  const V near = keep(m.density != 0, ends.near),
          pull = ends.sign * m.density * ends.ratio_less_one;
  V by_width = 0, by_rise = 0, by_slope = 0, by_squares = 0;
  if (ends.any_closed) {
    const V far = m.density * ends.ratio;
    by_width = times_or_zero(far, z.width);
    by_rise = times_or_zero(far, m.rise);
    by_slope = times_or_zero(by_width, fma(ends.sign, m.rise, m.slope));
    by_squares = times_or_zero(by_slope, z.lower + z.upper);
  }
  const V by_scale = fma(near, pull, by_width), bend = times_or_zero(pull, m.lean) + by_rise;
  return {.value = m.nll,
          .grad = {pull, by_scale},
          .curvature = {},
          .hessian = {bend, fma(pull, by_width - 1, fma(near, bend, by_slope)),
                      fma(by_width, fma(2 * near, pull, by_width),
                          fma(near * near, bend, by_squares - by_scale))}};
}

// This law needs no such care. With h = exp(lower) and the rise d = exp(upper) - h, the loss is
// h - log(1 - exp(-d)), and log d falls by 1 with the location and by `stretch` with the log scale.
template <class T>
FL_INLINE Terms<T, 2> within(SmallestExtreme, const Span<T>& z) {
  using V = Vec<T>;
  const V h = PlainExp<T>(z.lower).value(), lower = keep(h != 0, z.lower), mixed = fma(lower, h, h);
  Terms<T, 2> t = {
      .value = h, .grad = {-h, -lower * h}, .curvature = {}, .hessian = {h, mixed, lower * mixed}};
  if (any(z.upper != kInf)) {
    // Below -50 the probability is proportional to exp(upper). It is found there, and scaled back.
    const V upper = max(z.upper, -50);
    const PlainExp<T> shrink(-z.width);
    const V rise = -PlainExp<T>(upper).value() * shrink.minus_one();
    const PlainExp<T> survives(-rise);
    const V share = -survives.minus_one(), pull = times_or_zero(survives.value(), rise / share);
    const V narrowness = times_or_zero(shrink.value(), -z.width / shrink.minus_one());
    const V stretch = keep(pull != 0, z.upper + narrowness),
            bend = times_or_zero(pull, rise + (pull - 1));
    t.value += max(-50 - z.upper, 0) - Log<T>(share, -survives.value()).value();
    t.grad[0] += pull;
    t.grad[1] += pull * stretch;
    t.hessian[0] += bend;
    t.hessian[1] += fma(bend, stretch, -pull);
    t.hessian[2] += fma(bend, stretch * stretch,
                        -pull * (stretch - times_or_zero(narrowness, z.width + narrowness)));
  }
  return t;
}

template <class FamilyOfY>
struct Likelihood {
  using Family = FamilyOfY;
  static constexpr Support kSupport = Family::kOfLogs ? kPositive : kAnyReal;
  static constexpr int kTargets = 1;
  static constexpr double kCost = 0.95;

  template <class T>
  static FL_INLINE Terms<T, 2> terms(Vec<T> y, Vec<T> location, const Scale<T>& scale) {
    return in_units(at_point<typename Family::Law>(standardised<Family>(y, location, scale)),
                    scale.inverse);
  }
};

template <class FamilyOfY>
struct Censored {
  using Family = FamilyOfY;
  using Law = typename Family::Law;
  static constexpr Support kSupport = {
      .rule = Family::kOfLogs ? "be a lower and an upper bound around a positive value, such as "
                                "[t, t] for an event at t and [t, inf] for none by then"
                              : "be a lower and an upper bound around a finite value, such as [y, "
                                "y] for y itself and [y, inf] for any above it",
      .low = Family::kOfLogs ? 0 : -kInf};
  static constexpr int kTargets = 2;
  static constexpr double kCost = std::is_same_v<Law, SmallestExtreme> ? 1.5 : 3.2;
  static constexpr double kFloor = Family::kOfLogs ? 0 : -kInf;

  template <class T>
  static FL_INLINE Mask<T> invalid_target(Bounds<T> y) {
    const Mask<T> is_empty = (y.lower > y.upper) | (y.lower == kInf) | (y.upper <= kFloor);
    return Family::kOfLogs ? is_empty | ((y.lower < 0) & (y.lower > -kInf)) : is_empty;
  }

  template <class T>
  static FL_INLINE Terms<T, 2> terms(Bounds<T> y, Vec<T> location, const Scale<T>& scale) {
    using V = Vec<T>;
    const Mask<T> open_below = y.lower <= kFloor, open_above = y.upper == kInf;
    const Mask<T> is_exact = y.lower == y.upper, says_nothing = open_below & open_above;
    const V bound =
        select(open_below | (y.upper != y.upper), select(open_above, 1, y.upper), y.lower);
    const Standard<T> first = standardised<Family>(bound, location, scale);
    Span<T> z = {select(open_below, -kInf, first.z), select(open_below, first.z, kInf), kInf};
    V trouble = 0;
    if (const Mask<T> closed = !(open_below | open_above | is_exact); any(closed)) {
      const V apart = y.upper - y.lower;
      const V width = (Family::kOfLogs ? log1p(apart / y.lower) : apart) * scale.inverse;
      // A sum saves a logarithm, unless the bounds are so far apart that it could cancel.
      V upper = first.z + width;
      if (const Mask<T> afresh = closed & (y.upper > 8 * y.lower);
          !Family::kOfLogs || any(afresh)) {
        const V own = standardised<Family>(y.upper, location, scale).z;
        upper = Family::kOfLogs ? select(afresh, own, upper) : own;
      }
      z.upper = select(closed, upper, z.upper);
      z.width = select(closed, select(width < kInf, width, upper - z.lower), kInf);
      // In float, a NaN has a width near underflow done again in double.
      if constexpr (kIsFloat<T>) trouble = keep(closed & (width < 1e-12), kNaN);
    }
    const Terms<T, 2> point = at_point<Law, T>({z.lower, first.log_stretch}),
                      span = within(Law(), z);
    const V nothing = keep(first.z != first.z, kNaN);
    const auto pick = [&](V if_exact, V otherwise) FL_ALWAYS {
      return select(is_exact, if_exact, select(says_nothing, nothing, otherwise));
    };
    Terms<T, 2> terms;
    terms.value = pick(point.value, span.value) + trouble;
    for_each_constant<2>([&](auto p)
                             FL_ALWAYS { terms.grad[p] = pick(point.grad[p], span.grad[p]); });
    // A bound says less of the scale than a value does. Yet with a smaller curvature, trees would
    // shrink the scale without end wherever every row is censored.
    terms.curvature[0] = pick(point.curvature[0], max(span.hessian[0], 0));
    terms.curvature[1] = point.curvature[1];
    for_each_constant<3>(
        [&](auto i) FL_ALWAYS { terms.hessian[i] = pick(point.hessian[i], span.hessian[i]); });
    return in_units(terms, scale.inverse);
  }
};

}  // namespace fusedloss
