// Vec<T> and Mask<T>: registers of floats or doubles. This file and vec_isa.hpp are the only
// ones that know Eigen's packets or an intrinsic.
#pragma once

#include <array>
#include <limits>
#include <type_traits>
#include <utility>

#include "abi.hpp"
#include "kernels/vec_isa.hpp"

namespace fusedloss {

// Vec<Several<T, N>> is N registers that go through each operation together. A long formula is
// one chain of dependent operations, and N chains side by side keep the CPU's units busy.
template <class T, int N>
struct Several;

template <class T>
struct Registers {
  using Scalar = T;
  static constexpr int kRegisters = 1;
};
template <class T, int N>
struct Registers<Several<T, N>> {
  using Scalar = T;
  static constexpr int kRegisters = N;
};

template <class T>
using Scalar = typename Registers<T>::Scalar;
template <class T>
constexpr int kRegisters = Registers<T>::kRegisters;
template <class T>
constexpr bool kIsFloat = std::is_same_v<Scalar<T>, float>;
template <class T>
constexpr int kLanes = isa::kLanes<Scalar<T>> * kRegisters<T>;
constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

#define FL_EACH_REGISTER FL_UNROLL for (int i = 0; i < kRegisters<T>; ++i)
#define FL_RETURN_EACH(Result, ...)             \
  Result result;                                \
  FL_EACH_REGISTER result.raw[i] = __VA_ARGS__; \
  return result

template <class T>
struct Mask {
  isa::Flags<Scalar<T>> raw[kRegisters<T>];

  // clang-format off
  friend FL_INLINE Mask operator&(Mask a, Mask b) { FL_RETURN_EACH(Mask, isa::both(a.raw[i], b.raw[i])); }
  friend FL_INLINE Mask operator|(Mask a, Mask b) { FL_RETURN_EACH(Mask, isa::either(a.raw[i], b.raw[i])); }
  friend FL_INLINE Mask operator!(Mask a) { FL_RETURN_EACH(Mask, isa::opposite(a.raw[i])); }
  // clang-format on
  friend FL_INLINE bool any(Mask a) {
    FL_UNROLL for (int i = 1; i < kRegisters<T>; ++i) a.raw[0] = isa::either(a.raw[0], a.raw[i]);
    return isa::any(a.raw[0]);
  }
};

template <class T>
struct Vec {
  using S = Scalar<T>;
  using M = Mask<T>;
  using Packet = isa::Packet<S>;
  static constexpr int kEach = isa::kLanes<S>;
  Packet raw[kRegisters<T>];

  Vec() = default;
  FL_INLINE Vec(Packet packet) { FL_EACH_REGISTER raw[i] = packet; }
  FL_INLINE Vec(double x) : Vec(ei::pset1<Packet>(static_cast<S>(x))) {}

  static FL_INLINE Vec load(const S* from) {
    FL_RETURN_EACH(Vec, ei::ploadu<Packet>(from + i * kEach));
  }
  FL_INLINE void store(S* to) const { FL_EACH_REGISTER ei::pstoreu(to + i * kEach, raw[i]); }
  // The first `count` lanes of a single register; no other memory is touched.
  static FL_INLINE Vec load(const T* from, int count, Vec fill) {
    return isa::load_first(from, count, fill.raw[0]);
  }
  FL_INLINE void store(T* to, int count) const { isa::store_first(to, count, raw[0]); }
  FL_INLINE S operator[](int lane) const { return raw[lane / kEach][lane % kEach]; }

#define FL_UNARY(name, packet_function) \
  friend FL_INLINE Vec name(Vec a) { FL_RETURN_EACH(Vec, packet_function(a.raw[i])); }
#define FL_BINARY(Result, name, packet_function)                 \
  friend FL_INLINE Result name(Vec a, Vec b) {                   \
    FL_RETURN_EACH(Result, packet_function(a.raw[i], b.raw[i])); \
  }
  FL_UNARY(operator-, -)
  FL_UNARY(abs, ei::pabs)
  FL_UNARY(sqrt, ei::psqrt)
  FL_UNARY(rint, ei::print)
  FL_UNARY(sin, ei::psin)
  FL_UNARY(cos, ei::pcos)
  FL_BINARY(Vec, operator+, ei::padd)
  FL_BINARY(Vec, operator-, ei::psub)
  FL_BINARY(Vec, operator*, ei::pmul)
  FL_BINARY(Vec, operator/, ei::pdiv)
  FL_BINARY(Vec, pow, ei::generic_pow)
  // A NaN in `a` comes through on every instruction set. One in `b` may not.
  FL_BINARY(Vec, min, isa::min)
  FL_BINARY(Vec, max, isa::max)
  // a 2^b, for the whole b that vec_isa.hpp allows.
  FL_BINARY(Vec, scale_once, isa::scale_once<S>)
  FL_BINARY(Vec, scale_twice, isa::scale_twice<S>)
  // As in C, only != holds for a NaN.
  FL_BINARY(M, operator<, isa::less)
  FL_BINARY(M, operator<=, isa::less_equal)
  FL_BINARY(M, operator==, isa::equal)
  FL_BINARY(M, operator!=, isa::unequal)
#undef FL_UNARY
#undef FL_BINARY
  friend FL_INLINE M operator>(Vec a, Vec b) { return b < a; }
  friend FL_INLINE M operator>=(Vec a, Vec b) { return b <= a; }
  FL_INLINE Vec& operator+=(Vec b) { return *this = *this + b; }
  FL_INLINE Vec& operator-=(Vec b) { return *this = *this - b; }
  FL_INLINE Vec& operator*=(Vec b) { return *this = *this * b; }
  // a b + c, rounded once where the instruction set can.
  friend FL_INLINE Vec fma(Vec a, Vec b, Vec c) {
    FL_RETURN_EACH(Vec, ei::pmadd(a.raw[i], b.raw[i], c.raw[i]));
  }
  // x = mantissa 2^power, with the mantissa in [0.75, 1.5).
  friend FL_INLINE void split(Vec x, Vec& mantissa, Vec& power) {
    FL_EACH_REGISTER isa::split<S>(x.raw[i], mantissa.raw[i], power.raw[i]);
  }
};

template <class T>
FL_INLINE Scalar<T> sum_lanes(Vec<T> a) {
  FL_UNROLL for (int i = 1; i < kRegisters<T>; ++i) a.raw[0] += a.raw[i];
  return ei::predux(a.raw[0]);
}

// One of the registers, and one register repeated.
template <class T>
FL_INLINE Vec<Scalar<T>> part_of(Vec<T> x, int i) {
  return x.raw[i];
}
template <class T>
FL_INLINE Vec<T> repeated(Vec<Scalar<T>> x) {
  return x.raw[0];
}

// Lets a number stand for a vector in the functions below.
template <class T>
using Like = std::type_identity_t<Vec<T>>;

template <class T>
FL_INLINE Vec<T> select(Mask<T> mask, Like<T> yes, Like<T> no) {
  FL_RETURN_EACH(Vec<T>, isa::select(mask.raw[i], yes.raw[i], no.raw[i]));
}

// x where the mask holds, and exactly 0 elsewhere.
template <class T>
FL_INLINE Vec<T> keep(Mask<T> mask, Like<T> x) {
  FL_RETURN_EACH(Vec<T>, isa::keep(mask.raw[i], x.raw[i]));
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

// Lane i is lane Pick::at(i) of a and b laid end to end.
template <class Pick, class T>
FL_INLINE Vec<T> shuffle(Vec<T> a, Vec<T> b) {
  return isa::shuffle<Pick, T>(a.raw[0], b.raw[0], std::make_integer_sequence<int, kLanes<T>>());
}

// The lanes of a Vec<T>, in double.
template <class T>
using Doubles = Several<double, kLanes<T> / kLanes<double>>;
template <class T>
using Wide = Vec<Doubles<T>>;

template <class T>
FL_INLINE Wide<T> widen(Vec<T> x) {
  if constexpr (kIsFloat<T>) {
    Wide<T> wide;
    FL_EACH_REGISTER wide.raw[2 * i] = isa::widen_low(x.raw[i]),
                                  wide.raw[2 * i + 1] = isa::widen_high(x.raw[i]);
    return wide;
  } else {
    FL_RETURN_EACH(Wide<T>, x.raw[i]);
  }
}

template <class T>
FL_INLINE Vec<T> narrow(Wide<T> x) {
  if constexpr (kIsFloat<T>) {
    FL_RETURN_EACH(
        Vec<T>, ei::pcast<isa::Packet<double>, isa::Packet<float>>(x.raw[2 * i], x.raw[2 * i + 1]));
  } else {
    FL_RETURN_EACH(Vec<T>, x.raw[i]);
  }
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace fusedloss
