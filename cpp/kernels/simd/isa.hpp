// What Eigen's packets lack or do slowly: mask registers, partial loads, exponent arithmetic.
#pragma once

#include <cstdint>
#include <limits>
#include <utility>

#include "kernels/simd/eigen.hpp"

// Forced inlining would make a sanitizer's build take half an hour.
#ifdef __SANITIZE_ADDRESS__
#define FL_ALWAYS
#define FL_FLATTEN
#else
#define FL_ALWAYS __attribute__((always_inline))
#define FL_FLATTEN __attribute__((flatten))
#endif
#define FL_INLINE FL_ALWAYS inline
#define FL_UNROLL _Pragma("GCC unroll 16")

namespace fusedloss {
namespace ei = Eigen::internal;

namespace isa {

template <class T>
using Packet = typename ei::packet_traits<T>::type;
template <class T>
constexpr int kLanes = ei::packet_traits<T>::size;
template <class T>
using Bits = decltype(Packet<T>() < Packet<T>());  // signed integers of the same width
template <class T>
constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
template <class T>
constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
// Adding this rounds to a whole number, which lands in the low bits.
template <class T>
constexpr T kRounder = T(1.5) * T(std::int64_t{1} << kMantissaBits<T>);

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kRegisterFile = 32;
#else
constexpr int kRegisterFile = 16;
#endif

#ifdef EIGEN_VECTORIZE_FMA
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <class Pick, class T, int... kLane>
FL_INLINE Packet<T> shuffle(Packet<T> a, Packet<T> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Bits<T>{Pick::at(kLane)...});
#endif
}

template <class T>
struct Words {
  using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
  typedef Word type __attribute__((vector_size(sizeof(Packet<T>))));
};

// The functions of `biased` take n + kBiasedRounder for a whole n, which has n + kBias in its low
// bits.
template <class T>
constexpr T kBiasedRounder = kRounder<T> + kBias<T>;

// 2^n for n from 1 - kBias to kBias. One less gives 0, and one more inf.
template <class T>
FL_INLINE Packet<T> two_to(Packet<T> biased) {
  return Packet<T>(typename Words<T>::type(biased) << kMantissaBits<T>);
}

// Two powers of two whose product is 2^n, for |n| < 2 kBias - 2.
template <class T>
FL_INLINE Packet<T> first_factor(Packet<T> biased) {
  return two_to<T>(Packet<T>((typename Words<T>::type(biased) + kBias<T>) >> 1));
}
template <class T>
FL_INLINE Packet<T> second_factor(Packet<T> biased) {
  const auto both = typename Words<T>::type(biased) + kBias<T>;
  return two_to<T>(Packet<T>(both - (both >> 1)));
}

template <class T>
FL_INLINE Packet<T> copysign(Packet<T> size, Packet<T> sign) {
  const Packet<T> sign_bit = ei::pset1<Packet<T>>(-0.0);
  return ei::por(ei::pandnot(size, sign_bit), ei::pand(sign, sign_bit));
}

#ifdef __AVX512F__

// Whether scale() and split() are single instructions that take any argument.
constexpr bool kHasExponents = true;

template <class T>
using Flags = std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>;
template <class T>
constexpr int kVanishingPower = -2 * kBias<T>;

// clang-format off
#define FL_FLAGS(F, n)                                                  \
  FL_INLINE F both(F a, F b) { return _kand_mask##n(a, b); }            \
  FL_INLINE F either(F a, F b) { return _kor_mask##n(a, b); }           \
  FL_INLINE F opposite(F a) { return _knot_mask##n(a); }                \
  FL_INLINE bool any(F a) { return !_kortestz_mask##n##_u8(a, a); }
FL_FLAGS(__mmask16, 16)
FL_FLAGS(__mmask8, 8)
#undef FL_FLAGS
// clang-format on

// clang-format off
#define FL_AVX512(T, P, s)                                                                         \
  FL_INLINE auto less(P a, P b) { return _mm512_cmp_##s##_mask(a, b, _CMP_LT_OQ); }                \
  FL_INLINE auto less_equal(P a, P b) { return _mm512_cmp_##s##_mask(a, b, _CMP_LE_OQ); }          \
  FL_INLINE auto equal(P a, P b) { return _mm512_cmp_##s##_mask(a, b, _CMP_EQ_OQ); }               \
  FL_INLINE auto unequal(P a, P b) { return _mm512_cmp_##s##_mask(a, b, _CMP_NEQ_UQ); }            \
  FL_INLINE P select(Flags<T> m, P yes, P no) { return _mm512_mask_blend_##s(m, no, yes); }        \
  FL_INLINE P keep(Flags<T> m, P x) { return _mm512_maskz_mov_##s(m, x); }                         \
  FL_INLINE P load_first(const T* from, int n, P fill) {                                           \
    return _mm512_mask_loadu_##s(fill, (1u << n) - 1, from);                                       \
  }                                                                                                \
  FL_INLINE void store_first(T* to, int n, P x) { _mm512_mask_storeu_##s(to, (1u << n) - 1, x); }  \
  FL_INLINE P scale(P x, P n) { return _mm512_scalef_##s(x, n); }                                  \
  FL_INLINE P mantissa(P x) {                                                                      \
    return _mm512_getmant_##s(x, _MM_MANT_NORM_p75_1p5, _MM_MANTISSA_SIGN_ENUM(3));                \
  }                                                                                                \
  FL_INLINE P exponent(P x) { return _mm512_getexp_##s(x); }                                       \
  FL_INLINE P add_where(Flags<T> m, P a, P b) { return _mm512_mask_add_##s(a, m, a, b); }
FL_AVX512(float, __m512, ps)
FL_AVX512(double, __m512d, pd)
#undef FL_AVX512
// clang-format on

template <class T>
FL_INLINE void split(Packet<T> x, Packet<T>& m, Packet<T>& e) {
  m = mantissa(x);
  e = add_where(less(m, ei::pset1<Packet<T>>(1)), exponent(x), ei::pset1<Packet<T>>(1));
}

template <class T>
FL_INLINE void split_normal(Packet<T> x, Packet<T>& m, Packet<T>& e) {
  split<T>(x, m, e);
}

FL_INLINE __m512d widen_low(__m512 x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
FL_INLINE __m512d widen_high(__m512 x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }

#else

constexpr bool kHasExponents = false;

template <class T>
using Flags = Bits<T>;
// two_to() gives exactly 0 for this power.
template <class T>
constexpr int kVanishingPower = -kBias<T>;

// clang-format off
template <class P> FL_INLINE auto less(P a, P b) { return a < b; }
template <class P> FL_INLINE auto less_equal(P a, P b) { return a <= b; }
template <class P> FL_INLINE auto equal(P a, P b) { return a == b; }
template <class P> FL_INLINE auto unequal(P a, P b) { return a != b; }
template <class B, class P> FL_INLINE P select(B m, P yes, P no) { return ei::pselect(P(m), yes, no); }
template <class B, class P> FL_INLINE P keep(B m, P x) { return ei::pand(P(m), x); }
template <class B> FL_INLINE B both(B a, B b) { return a & b; }
template <class B> FL_INLINE B either(B a, B b) { return a | b; }
template <class B> FL_INLINE B opposite(B a) { return ~a; }
template <class B> FL_INLINE bool any(B m) { return ei::predux_any(Packet<float>(m)); }
// clang-format on

#ifdef __AVX2__
FL_INLINE __m256i first_words(int n) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(n), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
template <class T>
FL_INLINE Packet<T> load_first(const T* from, int n, Packet<T> fill) {
  const __m256i m = first_words(n * (sizeof(T) / 4));
  return select(m, Packet<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), m)), fill);
}
template <class T>
FL_INLINE void store_first(T* to, int n, Packet<T> x) {
  _mm256_maskstore_ps(reinterpret_cast<float*>(to), first_words(n * (sizeof(T) / 4)), __m256(x));
}
FL_INLINE __m256d widen_low(__m256 x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
FL_INLINE __m256d widen_high(__m256 x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
#else
template <class T>
FL_INLINE Packet<T> load_first(const T* from, int n, Packet<T> fill) {
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) if (i < n) fill[i] = from[i];
  return fill;
}
template <class T>
FL_INLINE void store_first(T* to, int n, Packet<T> x) {
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) if (i < n) to[i] = x[i];
}
FL_INLINE Packet<double> widen_low(Packet<float> x) { return Packet<double>{x[0], x[1]}; }
FL_INLINE Packet<double> widen_high(Packet<float> x) { return Packet<double>{x[2], x[3]}; }
#endif

// x 2^n, for the n that two_to() takes.
template <class P>
FL_INLINE P scale(P x, P n) {
  using T = std::decay_t<decltype(x[0])>;
  return x * two_to<T>(n + kBiasedRounder<T>);
}

// x = m 2^e with m in [0.75, 1.5), for a positive normal x.
template <class T>
FL_INLINE void split_normal(Packet<T> x, Packet<T>& m, Packet<T>& e) {
  using P = Packet<T>;
  using W = typename Words<T>::type;
  const auto bits = [](T value) FL_ALWAYS { return W(ei::pset1<P>(value)); };
  const W above = W(x) - bits(0.75);
  m = P((above & (bits(std::numeric_limits<T>::min()) - 1)) + bits(0.75));
  if constexpr (sizeof(T) == 4) {
    e = __builtin_convertvector(Bits<T>(above) >> kMantissaBits<T>, P);
  } else {  // there is no such shift or conversion for 64 bits
    e = P((above + bits(1)) >> kMantissaBits<T> | bits(kRounder<T>)) - kBiasedRounder<T>;
  }
}

// The same for any x. Where log x is not finite, m is 1 and e is that logarithm.
template <class T>
FL_INLINE void split(Packet<T> x, Packet<T>& m, Packet<T>& e) {
  using Limits = std::numeric_limits<T>;
  const auto all = [](T value) { return ei::pset1<Packet<T>>(value); };
  const auto tiny = x < Limits::min(), regular = (x > 0) & (x <= Limits::max());
  split_normal<T>(select(tiny, x * T(0x1p64), x), m, e);
  const Packet<T> special = select(x == 0, all(-Limits::infinity()), ei::psqrt(x));
  m = select(regular, m, all(1));
  e = select(regular, e - keep(tiny, all(64)), special);
}

#endif

// Eigen's x86 versions are inline assembly, which cannot take an operand from memory.
#ifdef __x86_64__
#if defined(__AVX512F__)
#define FL_MM(name) _mm512_##name
#elif defined(__AVX2__)
#define FL_MM(name) _mm256_##name
#else
#define FL_MM(name) _mm_##name
#endif
FL_INLINE Packet<float> min(Packet<float> a, Packet<float> b) { return FL_MM(min_ps)(b, a); }
FL_INLINE Packet<float> max(Packet<float> a, Packet<float> b) { return FL_MM(max_ps)(b, a); }
FL_INLINE Packet<double> min(Packet<double> a, Packet<double> b) { return FL_MM(min_pd)(b, a); }
FL_INLINE Packet<double> max(Packet<double> a, Packet<double> b) { return FL_MM(max_pd)(b, a); }
#undef FL_MM
#else
// clang-format off
template <class P> FL_INLINE P min(P a, P b) { return ei::pmin(a, b); }
template <class P> FL_INLINE P max(P a, P b) { return ei::pmax(a, b); }
// clang-format on
#endif

// AVX2 shuffles quickly only within each half of a register. Elsewhere a register is one such
// piece.
#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kPieces = 2;
template <class T>
FL_INLINE Packet<T> load_pieces(const T* from, std::int64_t step) {
  const auto at = [&](int piece) { return reinterpret_cast<const float*>(from + piece * step); };
  return Packet<T>(_mm256_loadu2_m128(at(1), at(0)));
}
template <class T>
FL_INLINE void store_pieces(T* to, std::int64_t step, Packet<T> x) {
  const auto at = [&](int piece) { return reinterpret_cast<float*>(to + piece * step); };
  _mm256_storeu2_m128(at(1), at(0), __m256(x));
}
#else
constexpr int kPieces = 1;
template <class T>
FL_INLINE Packet<T> load_pieces(const T* from, std::int64_t) {
  return ei::ploadu<Packet<T>>(from);
}
template <class T>
FL_INLINE void store_pieces(T* to, std::int64_t, Packet<T> x) {
  ei::pstoreu(to, x);
}
#endif

// One vector of floats from float16, at any alignment.
FL_INLINE Packet<float> load_half(const char* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(from)));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(from)));
#else
  Eigen::half h[4];
  __builtin_memcpy(static_cast<void*>(h), from, sizeof h);
  return Packet<float>{float(h[0]), float(h[1]), float(h[2]), float(h[3])};
#endif
}

}  // namespace isa
}  // namespace fusedloss
