// Vec<T> and Mask<T>: one register of floats or doubles. This file and vec_isa.hpp are the only
// ones that know Eigen's packets or an intrinsic.
#pragma once

#include <array>
#include <limits>
#include <type_traits>
#include <utility>

#include "abi.hpp"
#include "kernels/vec_isa.hpp"

namespace fusedloss {

template <class T>
constexpr bool kIsFloat = std::is_same_v<T, float>;
template <class T>
constexpr int kLanes = isa::kLanes<T>;
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <class T>
struct Mask {
  isa::Flags<T> raw;

  friend FL_INLINE Mask operator&(Mask a, Mask b) { return {isa::Flags<T>(a.raw & b.raw)}; }
  friend FL_INLINE Mask operator|(Mask a, Mask b) { return {isa::Flags<T>(a.raw | b.raw)}; }
  friend FL_INLINE Mask operator!(Mask a) { return {isa::Flags<T>(~a.raw)}; }
  friend FL_INLINE bool any(Mask a) { return isa::any(a.raw); }
};

template <class T>
struct Vec {
  using Scalar = T;
  using M = Mask<T>;
  isa::Packet<T> raw;

  Vec() = default;
  FL_INLINE Vec(isa::Packet<T> packet) : raw(packet) {}
  FL_INLINE Vec(double x) : raw(ei::pset1<isa::Packet<T>>(static_cast<T>(x))) {}

  static FL_INLINE Vec load(const T* from) { return ei::ploadu<isa::Packet<T>>(from); }
  FL_INLINE void store(T* to) const { ei::pstoreu(to, raw); }
  // The first `count` lanes only; no other memory is touched.
  static FL_INLINE Vec load(const T* from, int count, Vec fill) {
    return isa::load_first(from, count, fill.raw);
  }
  FL_INLINE void store(T* to, int count) const { isa::store_first(to, count, raw); }
  FL_INLINE T operator[](int lane) const { return raw[lane]; }

  friend FL_INLINE Vec operator+(Vec a, Vec b) { return ei::padd(a.raw, b.raw); }
  friend FL_INLINE Vec operator-(Vec a, Vec b) { return ei::psub(a.raw, b.raw); }
  friend FL_INLINE Vec operator*(Vec a, Vec b) { return ei::pmul(a.raw, b.raw); }
  friend FL_INLINE Vec operator/(Vec a, Vec b) { return ei::pdiv(a.raw, b.raw); }
  friend FL_INLINE Vec operator-(Vec a) { return -a.raw; }
  FL_INLINE Vec& operator+=(Vec b) { return *this = *this + b; }
  FL_INLINE Vec& operator-=(Vec b) { return *this = *this - b; }
  FL_INLINE Vec& operator*=(Vec b) { return *this = *this * b; }
  // a b + c, rounded once where the instruction set can.
  friend FL_INLINE Vec fma(Vec a, Vec b, Vec c) { return ei::pmadd(a.raw, b.raw, c.raw); }
  friend FL_INLINE Vec abs(Vec a) { return ei::pabs(a.raw); }
  friend FL_INLINE Vec sqrt(Vec a) { return ei::psqrt(a.raw); }
  friend FL_INLINE Vec rint(Vec a) { return ei::print(a.raw); }
  friend FL_INLINE Vec sin(Vec a) { return ei::psin(a.raw); }
  friend FL_INLINE Vec cos(Vec a) { return ei::pcos(a.raw); }
  friend FL_INLINE Vec pow(Vec a, Vec b) { return ei::generic_pow(a.raw, b.raw); }
  // A NaN in `a` comes through on every instruction set. One in `b` may not.
  friend FL_INLINE Vec min(Vec a, Vec b) { return isa::min(a.raw, b.raw); }
  friend FL_INLINE Vec max(Vec a, Vec b) { return isa::max(a.raw, b.raw); }
  friend FL_INLINE T sum_lanes(Vec a) { return ei::predux(a.raw); }

  // As in C, only != holds for a NaN.
  friend FL_INLINE M operator<(Vec a, Vec b) { return {isa::less(a.raw, b.raw)}; }
  friend FL_INLINE M operator<=(Vec a, Vec b) { return {isa::less_equal(a.raw, b.raw)}; }
  friend FL_INLINE M operator==(Vec a, Vec b) { return {isa::equal(a.raw, b.raw)}; }
  friend FL_INLINE M operator!=(Vec a, Vec b) { return {isa::unequal(a.raw, b.raw)}; }
  friend FL_INLINE M operator>(Vec a, Vec b) { return b < a; }
  friend FL_INLINE M operator>=(Vec a, Vec b) { return b <= a; }
};

// Lets a number stand for a vector in the functions below.
template <class T>
using Like = std::type_identity_t<Vec<T>>;

template <class T>
FL_INLINE Vec<T> select(Mask<T> mask, Like<T> yes, Like<T> no) {
  return isa::select(mask.raw, yes.raw, no.raw);
}

// x where the mask holds, and exactly 0 elsewhere.
template <class T>
FL_INLINE Vec<T> keep(Mask<T> mask, Like<T> x) {
  return isa::keep(mask.raw, x.raw);
}

// a b, where a = 0 gives 0 even if b is infinite or NaN.
template <class T>
FL_INLINE Vec<T> times_or_zero(Vec<T> a, Like<T> b) {
  return keep(a != 0, a * b);
}

template <class T>
FL_INLINE Vec<T> clamp(Vec<T> x, Like<T> low, Like<T> high) {
  return min(max(x, low), high);
}

template <class T>
FL_INLINE bool holds(Mask<T> mask, int lane) {
  return keep(mask, 1)[lane] != 0;
}

// Lane i is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class T>
FL_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return isa::shuffle<Pick, T>(a.raw, b.raw, std::make_integer_sequence<int, kLanes<T>>());
}

template <class T>
FL_INLINE void transpose_square(Vec<T> (&rows)[kLanes<T>]) {
  ei::PacketBlock<isa::Packet<T>, kLanes<T>> block;
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) block.packet[i] = rows[i].raw;
  ei::ptranspose(block);
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) rows[i] = block.packet[i];
}

// The lanes of a Vec<T>, in double.
template <class T>
struct Wide {
  static constexpr int kParts = kIsFloat<T> ? 2 : 1;
  Vec<double> parts[kParts];

  FL_INLINE Wide(Vec<T> x = 0) {
    if constexpr (kIsFloat<T>) {
      parts[0] = isa::widen_low(x.raw);
      parts[1] = isa::widen_high(x.raw);
    } else {
      parts[0] = x;
    }
  }
  static FL_INLINE Wide load(const double* from) {
    Wide x;
    for (int i = 0; i < kParts; ++i) x.parts[i] = Vec<double>::load(from + i * kLanes<double>);
    return x;
  }
  FL_INLINE Vec<T> narrow() const {
    if constexpr (kIsFloat<T>) {
      return ei::pcast<isa::Packet<double>, isa::Packet<float>>(parts[0].raw, parts[1].raw);
    } else {
      return parts[0];
    }
  }
  FL_INLINE Wide& operator+=(const Wide& b) {
    for (int i = 0; i < kParts; ++i) parts[i] += b.parts[i];
    return *this;
  }
  friend FL_INLINE Wide operator*(Wide a, const Wide& b) {
    for (int i = 0; i < kParts; ++i) a.parts[i] *= b.parts[i];
    return a;
  }
  friend FL_INLINE double sum_lanes(const Wide& a) {
    return sum_lanes(kParts == 2 ? a.parts[0] + a.parts[kParts - 1] : a.parts[0]);
  }
};

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace fusedloss
