// A loss's gradient times a vector, as a loss of its own. Its outputs are the vector's members and
// then the loss's, in which its gradient is the Hessian times the vector.
#pragma once

#include "kernels/loops/elementwise/terms.hpp"

namespace fusedloss {

template <template <class> class LossOf>
struct AlongVector {
  template <class T>
  struct Loss : LossOf<T> {
    using Inner = LossOf<T>;
    using Inner::Inner;
    static constexpr int P = Inner::kOutputs.size();
    static constexpr std::array<const char*, 2 * P> kOutputs = {};

    template <int... p>
    FL_INLINE Terms<T, P> at(auto y, const Vec<T>* x, std::integer_sequence<int, p...>) const {
      return Inner::operator()(y, x[p]...);
    }

    template <class... V>
    FL_INLINE Terms<T, 2 * P> operator()(auto y, V... arguments) const {
      const Vec<T> all[] = {arguments...};
      const Terms<T, P> inner = at(y, all + P, std::make_integer_sequence<int, P>());
      Terms<T, 2 * P> terms;
      terms.value = 0;
      for_each_constant<P>([&](auto p) FL_ALWAYS {
        terms.value += times_or_zero(all[p], inner.grad[p]);
        terms.grad[p] = inner.grad[p];
        terms.grad[P + p] = 0;
        for_each_constant<P>([&](auto q) FL_ALWAYS {
          constexpr int kRow = p > q ? p : q, kColumn = p + q - kRow;
          terms.grad[P + p] +=
              times_or_zero(all[q], inner.hessian[kRow * (kRow + 1) / 2 + kColumn]);
        });
      });
      return terms;
    }
  };
};

}  // namespace fusedloss
