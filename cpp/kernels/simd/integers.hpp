// Vectors of 32-bit words that each hold two or four small integers, and their dot products.
#pragma once

#include "kernels/simd/vec.hpp"

// The libraries are built for CPUs that may lack these instructions, so they are written as
// assembly, and has_integer_dots() must be asked first. Plain AVX2 and NEON gain nothing from
// 16-bit integers.
#ifdef __AVX2__
#define FL_INTEGER_DOTS
#include <cpuid.h>
#endif

namespace fusedloss {

#ifndef FL_INTEGER_DOTS
constexpr bool kMayHaveIntegerDots = false;
#else
constexpr bool kMayHaveIntegerDots = true;

// As many words as a Vec<float> has lanes.
typedef std::uint32_t Words __attribute__((vector_size(sizeof(isa::Packet<float>))));
using SignedWords = isa::Bits<float>;

// Whether the CPU has VNNI at this width.
inline bool has_integer_dots() {
  static const bool has = [] {
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool is_wide = sizeof(Words) == 64;
    __get_cpuid_count(7, is_wide ? 0 : 1, &a, &b, &c, &d);
    return is_wide ? c >> 11 & 1 : a >> 4 & 1;
  }();
  return has;
}

#ifdef __AVX512F__
#define FL_DOTS(name) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define FL_DOTS(name) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

// Each word of the sum gains the dot product of a word of `a` with one of `b`. The bytes of `a` are
// unsigned, and all else is signed.
template <class Code>
FL_INLINE Words add_dots(Words a, Words b, Words sum) {
  if constexpr (sizeof(Code) == 2) {
    FL_DOTS("vpdpwssd");
  } else {
    FL_DOTS("vpdpbusd");
  }
  return sum;
}
#undef FL_DOTS

FL_INLINE Words load_words(const std::uint32_t* from) {
  Words words;
  __builtin_memcpy(&words, from, sizeof words);
  return words;
}

FL_INLINE void store_words(Words words, std::uint32_t* to) {
  __builtin_memcpy(to, &words, sizeof words);
}

FL_INLINE Vec<float> as_floats(Words signed_words) {
  return __builtin_convertvector(SignedWords(signed_words), isa::Packet<float>);
}

// The nearest whole number to x + `plus` is in the low 16 bits of each word.
FL_INLINE Words rounded_bits(Vec<float> x, int plus = 0) {
  return Words((x + (isa::kRounder<float> + plus)).raw[0]);
}

// exp(x) to 6% for x from -80 to 80, where it stops. It writes x / log 2 into a float's exponent.
FL_INLINE Vec<float> rough_exp(Vec<float> x) {
  const Vec<float> bits = fma(clamp(x, -80, 80), 0x1p23 * 1.442695, 0x1p23 * 126.96);
  return isa::Packet<float>(__builtin_convertvector(bits.raw[0], SignedWords));
}

// Bit i is lane i.
FL_INLINE unsigned bits_of(Mask<float> mask) {
#ifdef __AVX512F__
  return mask.raw[0];
#else
  return _mm256_movemask_ps(__m256(mask.raw[0]));
#endif
}
#endif

}  // namespace fusedloss
