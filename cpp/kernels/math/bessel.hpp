// The modified Bessel function I0, in the pieces that the von Mises distribution needs. They are
// for x >= 0, and A = I1 / I0 is the derivative of log I0.
#pragma once

#include "kernels/math/rational.hpp"

namespace fusedloss {

template <class T>
class Bessel {
 public:
  FL_INLINE explicit Bessel(Vec<T> x) : x_(x), w_(1 / (1 + x)) {}

  // (exp(-x) I0(x))^2, which falls from 1 like 1 / (2 pi x).
  FL_INLINE Vec<T> scaled_square() const { return w_ * fit<BesselFit, FarBesselFit>(); }
  // 1 - A(x), which falls from 1 like 1 / (2 x).
  FL_INLINE Vec<T> gap() const { return w_ * fit<BesselGapFit, FarBesselGapFit>(); }
  // A'(x) factor^2, which holds where A' alone would underflow.
  FL_INLINE Vec<T> bend(Vec<T> factor = 1) const {
    return (w_ * factor) * (w_ * factor) * fit<BesselBendFit, FarBesselBendFit>();
  }

 private:
  template <template <class> class Near, template <class> class Far>
  FL_INLINE Vec<T> fit() const {
    return select(x_ > 16, rational<Far>(w_), rational<Near>(x_));
  }
  Vec<T> x_, w_;
};

}  // namespace fusedloss
