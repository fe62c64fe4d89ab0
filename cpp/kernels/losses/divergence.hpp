// The Kullback-Leibler divergence of one softmax from another.
//
// With a the probabilities under which the mean is taken, b the others, and c = log(b / a),
//   KL(a | b) = sum(a (exp(c) - 1 - c)).
// No term is negative, so nearly equal rows keep their digits as long as c does. It is therefore
// taken from the difference of the logits, and never from that of two logarithms.
//
// The normalisers in c have a rounding error, which moves every c alike. That error is the excess,
// sum(a (exp(c) - 1)). It adds half its square to the sum, which is taken out again.
//
// The same sum merges the parts of a row, by the chain rule: each part is then one class.
//
// This file has the mathematics. Those in divergence/ gather the sums and spread the gradient.
#pragma once

#include "kernels/loops/signature.hpp"
#include "kernels/math/log.hpp"

namespace fusedloss {

FL_OPTIONS(DivergenceOptions, temperature, beta);

// b - a exactly, as its rounded value and the rest (Knuth's two-sum).
template <class T>
struct Difference {
  Vec<T> high, low;

  FL_INLINE Difference(Vec<T> b, Vec<T> a) : high(b - a) {
    const Vec<T> minus_a = high - b;
    low = keep(abs(high) < kInf, (b - (high - minus_a)) - (a + minus_a));
  }
};

// c, from a class's two logits. `centre` is near their difference, and `shift` is the rest of the
// normalisers' log ratio. A class that both rows mask gets 0.
template <class T>
FL_INLINE Vec<T> log_ratio(const Difference<T>& logits, Vec<T> centre, Like<T> inverse_temperature,
                           Vec<T> shift) {
  const Vec<T> c = fma((logits.high - centre) + logits.low, inverse_temperature, -shift);
  return keep(logits.high == logits.high, c);
}

// a c, where a masked class has a = 0 and c = inf.
template <class T>
FL_INLINE Vec<T> weighted(Vec<T> a, Vec<T> c) {
  return a * min(c, std::numeric_limits<Scalar<T>>::max());
}

template <class T>
struct ClassTerms {
  Vec<T> value;   // a (exp(c) - 1 - c)
  Vec<T> excess;  // a (exp(c) - 1), which is b - a

  // Near 0 they come from the series of exp(c / 2). Further out, b - a no longer cancels.
  FL_INLINE ClassTerms(Vec<T> a, Vec<T> b, Vec<T> c) {
    const Vec<T> half = 0.5 * c, half_tail = half * half * rational<ExpFit>(half);
    const Vec<T> tail = fma(half + half_tail, half + half_tail, 2 * half_tail);
    const Mask<T> is_near = abs(c) < kLog2;
    excess = select(is_near, a * (c + tail), b - a);
    value = select(is_near, a * tail, select(c == -kInf, kInf, excess - weighted(a, c)));
  }
};

template <class T>
FL_INLINE Vec<T> divergence(Vec<T> sum, Vec<T> excess) {
  return max(fma(-0.5 * excess, excess, sum), 0);
}

// A class's terms of beta KL(p | m) + (1 - beta) KL(s | m), where m = beta p + (1 - beta) s and
// c = log(s / p). The gradient in the student's logit is `slope` less s times the slopes' sum.
template <class T>
struct MixedTerms {
  Vec<T> value, slope;

  FL_INLINE MixedTerms(Vec<T> p, Vec<T> s, Vec<T> c, double beta) {
    // Past this, the smaller probability is nothing beside the larger.
    constexpr double kFurthest = kIsFloat<T> ? 80 : 700;
    const ScaledExp<T> ratio(-min(abs(c), kFurthest));  // of the smaller to the larger
    const Mask<T> p_is_larger = c < 0;
    const Vec<T> larger = select(p_is_larger, beta, 1 - beta),
                 smaller = select(p_is_larger, 1 - beta, beta);
    const Vec<T> over_larger =
        Log<T>(fma(smaller, ratio.value(), larger), smaller * ratio.minus_one()).value();
    const Vec<T> over_smaller = log1p(-larger * ratio.minus_one() / ratio.value());
    const Vec<T> m = fma(p, beta, s * (1 - beta));
    const Vec<T> over_p = select(p_is_larger, over_larger, over_smaller);  // log(m / p)
    const Vec<T> over_s = select(p_is_larger, over_smaller, over_larger);
    value = fma(ClassTerms<T>(p, m, over_p).value, beta,
                ClassTerms<T>(s, m, over_s).value * (1 - beta));
    slope = (beta - 1) * s * over_s;
  }
};

}  // namespace fusedloss
