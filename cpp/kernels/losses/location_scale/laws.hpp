// The standard distributions that a location and a scale move. For a value z, each has
//
//   density(z)      minus its log density, and the first two derivatives of that
//   kInformation    the Fisher information of the location and of the log scale
//
// and a symmetric one also has
//
//   mass(span)      minus the log probability of an interval, and what its derivatives need
//   distance(z)     the parts of its ranked probability score
//   kScoreCurvature the expected Hessian of the score, in the same two
#pragma once

#include "kernels/math/normal.hpp"

namespace fusedloss {

template <class T>
struct Density {
  Vec<T> nll, slope, bend;
};

// An interval, whose width is known better than the difference of its ends. One may be infinite.
template <class T>
struct Span {
  Vec<T> lower, upper, width;
};

// Its ends, told apart by their density: the near one has the greater.
template <class T>
struct Ends {
  Vec<T> sign;  // 1 if the near one is the lower, and else -1
  Vec<T> near, far;
  bool any_closed;
  Vec<T> ratio = 0, ratio_less_one = -1;  // of the far end's density to the near end's

  // `drop` is the nll at the upper end less that at the lower, where both are finite.
  FL_INLINE Ends(const Span<T>& z, Vec<T> drop) : any_closed(any(z.width < kInf)) {
    drop = select(z.width < kInf, drop, select(z.lower == -kInf, -kInf, kInf));
    sign = select(drop < 0, -1, 1);
    near = select(drop < 0, z.upper, z.lower);
    far = select(drop < 0, z.lower, z.upper);
    if (!any_closed) return;
    const PlainExp<T> e(-abs(drop));
    ratio = e.value();
    ratio_less_one = e.minus_one();
  }
};

template <class T>
struct Mass {
  Ends<T> ends;
  Vec<T> nll;
  Vec<T> density;  // at the near end, over the interval's probability
  Vec<T> slope;    // of the nll of a point, at the near end
  Vec<T> lean;     // that slope less its mean over the interval, which would cancel in a tail
  Vec<T> rise;     // of that slope, from the lower end to the upper
};

// The score is |z| at a scale of 0. Otherwise it is z slope + rest.
template <class T>
struct Distance {
  Vec<T> slope, rest, bend;
};

struct Normal {
  static constexpr double kInformation[] = {1, 2};
  static constexpr double kScoreCurvature[] = {kInverseRootPi, kInverseRootPi / 2};

  template <class T>
  static FL_INLINE Density<T> density(Vec<T> z) {
    return {fma(0.5 * z, z, kHalfLog2Pi), z, 1};
  }

  // An interval from a to b, mirrored so that |a| <= b, has the probability
  //   density(a) (1 / hazard(a) - ratio / hazard(b))          if a >= 0,
  //   1 - density(a) (1 / hazard(-a) + ratio / hazard(b))     otherwise.
  template <class T>
  static FL_INLINE Mass<T> mass(const Span<T>& z) {
    using V = Vec<T>;
    const V drop = 0.5 * z.width * (z.lower + z.upper);
    const Ends<T> ends(z, drop);
    const V a = ends.sign * ends.near, b = ends.sign * ends.far;
    const V excess = hazard_excess(abs(a)), hazard = abs(a) + excess, tail = 1 / hazard;
    const V far_excess = ends.any_closed ? hazard_excess(b) : 0;
    const V beyond = ends.any_closed ? ends.ratio / (b + far_excess) : 0;
    const V at_a = 0.5 * kHazardAtZero * exp_nonpositive(-0.5 * a * a);
    const V outside = at_a * (tail + beyond);
    Mask<T> straddles = a < 0;
    V share = select(straddles, 1 - outside, tail - beyond);
    const Mask<T> narrow = (z.width < 0.7) & (abs(drop) < 0.7);
    V moment = 0;
    if (any(narrow)) {
      share = select(narrow, narrow_share(a, z.width, moment), share);
      straddles = straddles & !narrow;
    }
    const V log_share = Log<T>(share, select(straddles, -outside, share - 1)).value();
    const V density = select(straddles, at_a, 1) / share;
    const V hazard_rise = z.width + (far_excess - excess);
    const V if_wide = select(a < 0, fma(density, ends.ratio_less_one, a),
                             times_or_zero(beyond, density * hazard_rise) - excess);
    const V lean = select(narrow, -(moment * density) * z.width, if_wide);
    return {.ends = ends,
            .nll = keep(!straddles, fma(0.5 * a, a, kHalfLog2Pi)) - log_share,
            .density = density,
            .slope = ends.near,
            .lean = ends.sign * lean,
            .rise = z.width};
  }

  // The integral of exp(-a t - t^2 / 2) from 0 to `width`, by its series in Hermite polynomials.
  // `moment` is set to the same integral with a factor t / width.
  template <class T>
  static FL_INLINE Vec<T> narrow_share(Vec<T> a, Vec<T> width, Vec<T>& moment) {
    const Vec<T> first = -a * width, second = -width * width;
    Vec<T> earlier = 1, term = first, sum = 0.5 * first, tilted = fma(first, 1.0 / 3, 0.5);
    for (int n = 2; n <= (kIsFloat<T> ? 13 : 25); ++n) {
      earlier = std::exchange(term, fma(first, term, second * earlier) * (1.0 / n));
      sum = fma(term, 1.0 / (n + 1), sum);
      tilted = fma(term, 1.0 / (n + 2), tilted);
    }
    moment = width * tilted;
    return fma(width, sum, width);
  }

  template <class T>
  static FL_INLINE Distance<T> distance(Vec<T> z) {
    const NormalTails<T> tails(abs(z));
    const Vec<T> bend = kHazardAtZero * tails.bell();
    return {select(z < 0, -tails.inside(), tails.inside()), bend - kInverseRootPi, bend};
  }
};

// Laplace's.
struct DoubleExponential {
  static constexpr double kInformation[] = {1, 1};
  static constexpr double kScoreCurvature[] = {0.5, 0.25};

  template <class T>
  static FL_INLINE Density<T> density(Vec<T> z) {
    return {abs(z) + kLog2, select(z > 0, 1, select(z < 0, -1, z)), 0};
  }

  // Mirrored as the normal's is, the probability is exp(-a) (1 - ratio) / 2 if a >= 0, and
  // otherwise 1 - exp(a) (1 + ratio) / 2.
  template <class T>
  static FL_INLINE Mass<T> mass(const Span<T>& z) {
    using V = Vec<T>;
    const Ends<T> ends(
        z, select(z.lower >= 0, z.width, select(z.upper <= 0, -z.width, z.lower + z.upper)));
    const V a = ends.sign * ends.near;
    const Mask<T> straddles = a < 0;
    const PlainExp<T> e(min(a, 0));
    // Beside a, the share is twice the probability over exp(-a).
    const V half = select(straddles, 0.5, 1), at_a = e.value() * half;
    const V share = -fma(at_a, ends.ratio_less_one, e.minus_one());
    const V outside = at_a * (keep(straddles, 1) + ends.ratio), density = at_a / share;
    const V slope = select(straddles, -ends.sign, ends.sign);
    return {.ends = ends,
            .nll = keep(!straddles, a + kLog2) - Log<T>(share, -outside).value(),
            .density = density,
            .slope = slope,
            .lean = keep(straddles, fma(ends.sign * density, ends.ratio_less_one, slope)),
            .rise = keep(straddles, 2)};
  }

  template <class T>
  static FL_INLINE Distance<T> distance(Vec<T> z) {
    const Vec<T> size = min(abs(z), 1e3);
    const PlainExp<T> e(-size);
    return {select(z < 0, e.minus_one(), -e.minus_one()), fma(e.value(), size + 1, -0.75),
            e.value()};
  }
};

// Gumbel's distribution of minima, which the logarithm of a Weibull variable has. The probability
// above z is exp(-exp(z)).
struct SmallestExtreme {
  static constexpr double kInformation[] = {1, 1.8236806608528793};  // (1 - gamma)^2 + pi^2 / 6

  template <class T>
  static FL_INLINE Density<T> density(Vec<T> z) {
    const PlainExp<T> e(z);
    return {e.value() - z, e.minus_one(), e.value()};
  }
};

// A law, whether it is that of the target's logarithm, and the sign of the log scale in its output.
template <class LawOfZ, bool kIsOfLogs, int kSignOfOutput = 1>
struct Family {
  using Law = LawOfZ;
  static constexpr bool kOfLogs = kIsOfLogs;
  static constexpr int kSign = kSignOfOutput;
};

using GaussianFamily = Family<Normal, false>;
using LaplaceFamily = Family<DoubleExponential, false>;
using LogNormalFamily = Family<Normal, true>;
using WeibullFamily = Family<SmallestExtreme, true, -1>;

}  // namespace fusedloss
