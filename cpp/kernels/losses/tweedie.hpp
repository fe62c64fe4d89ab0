// Tweedie's unit deviance for the mean exp(eta) and a power between 1 and 2. With a = 2 - power,
// b = power - 1, r = eta - log y and R(x) = exp(x) - 1 - x, it is
//   2 y^a (R(a r) / a + R(-b r) / b),
// whose terms are not negative, and are finite at either end of the powers. At y = 0 it is
// 2 exp(a eta) / a.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"
#include "kernels/math/log.hpp"

namespace fusedloss {

template <class T>
struct Tweedie : ElementwiseLoss {
  using V = Vec<T>;
  FL_OPTIONS(Options, power);
  static constexpr std::array kOutputs = {"log_mean"};
  static constexpr Support kSupport = kNonNegative;
  static constexpr double kCost = 0.6;
  V a, b, over_a, over_b;
  bool is_halfway;

  explicit Tweedie(Options options)
      : a(2 - options.power),
        b(options.power - 1),
        over_a(1 / (2 - options.power)),
        over_b(1 / (options.power - 1)),
        is_halfway(options.power == 1.5) {}

  bool is_plain() const { return is_halfway; }
  FL_INLINE void make_plain() { is_halfway = true; }

  // At the usual power of 1.5 it is 4 (sqrt(mean) - sqrt(y))^2 / sqrt(mean).
  static FL_INLINE Terms<T, 1> halfway(V y, V eta) {
    const V root = PlainExp<T>(0.5 * eta).value(), root_y = sqrt(y), gap = root - root_y;
    const V ratio = keep(y != 0, root_y / root), share = 1 - ratio;
    return {.value = 4 * gap * share,
            .grad = {2 * gap * (1 + ratio)},
            .curvature = {2 * root},
            .hessian = {fma(root_y, ratio, root)}};
  }

  FL_INLINE Terms<T, 1> operator()(V y, V eta) const {
    if (is_halfway) return halfway(y, eta);
    const Mask<T> seen = y != 0;
    const Log<T> log_y(select(seen, y, 1));
    const V r = keep(seen, log_y.taken_from(eta));
    const V size = 2 * PlainExp<T>(a * select(seen, log_y.value(), eta)).value();
    const PlainExp<T> up(a * r), down(-b * r);
    const V deviance = fma(up.remainder(a * r), over_a, down.remainder(-b * r) * over_b);
    V rising = size * up.value(), falling = keep(seen, size * down.value());
    V value = size * select(seen, deviance, over_a);
    V grad = size * select(seen, up.minus_one() - down.minus_one(), 1);
    if constexpr (!kIsFloat<T>) {
      // An exponential of r may overflow where its product with y^a does not.
      if (const Mask<T> far = abs(r) > 700; any(far)) {
        rising = select(far, 2 * exp(a * eta), rising);
        falling = select(far, 2 * exp(fma(-b, eta, log_y.value())), falling);
        value = select(far, fma(rising - size, over_a, (falling - size) * over_b), value);
        grad = select(far, rising - falling, grad);
      }
    }
    return {.value = value,
            .grad = {grad},
            .curvature = {rising},
            .hessian = {fma(a, rising, b * falling)}};
  }
};

}  // namespace fusedloss
