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

    // function(the loss's own outputs...).
    static FL_INLINE auto of_outputs(const auto& function, const Vec<T> (&all)[2 * P]) {
      return [&]<int... p>(std::integer_sequence<int, p...>) FL_ALWAYS {
        return function(all[P + p]...);
      }(std::make_integer_sequence<int, P>());
    }

    // A long vector could also bring back a second derivative that float has lost to underflow.
    FL_INLINE Mask<T> needs_double(auto y, auto... arguments) const {
      const Vec<T> all[] = {arguments...};
      Mask<T> found = {};
      for_each_constant<P>([&](auto p) FL_ALWAYS { found = found | (abs(all[p]) > 1e6); });
      const Inner& loss = *this;
      const auto with_own = [&](auto... x) FL_ALWAYS {
        if constexpr (requires { loss.needs_double(y, x...); }) {
          return found | loss.needs_double(y, x...);
        } else {
          return found;
        }
      };
      return of_outputs(with_own, all);
    }

    template <class... V>
    FL_INLINE Terms<T, 2 * P> operator()(auto y, V... arguments) const {
      const Vec<T> all[] = {arguments...};
      const Inner& loss = *this;
      const Terms<T, P> inner = of_outputs([&](auto... x) FL_ALWAYS { return loss(y, x...); }, all);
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
        // A product that overflows makes the value NaN, which sends the block to double.
        if (kIsFloat<T>) terms.value = fma(terms.grad[P + p], 0, terms.value);
      });
      return terms;
    }
  };
};

}  // namespace fusedloss
