// Vec<T> and Mask<T>: registers of floats or doubles. This file and isa.hpp are the only
// ones that know Eigen's packets or an intrinsic.
#pragma once

#include <array>
#include <limits>
#include <type_traits>
#include <utility>

#include "abi.hpp"
#include "kernels/simd/isa.hpp"

namespace fusedloss {

// Vec<Unrolled<T, N>> is N registers that go through each operation together. A long formula is
// one chain of dependent operations, and N chains side by side keep the CPU's units busy.
template <class T, int N>
struct Unrolled;

template <class T>
struct Registers {
  using Scalar = T;
  static constexpr int kRegisters = 1;
};
template <class T, int N>
struct Registers<Unrolled<T, N>> {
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

// Runs a statement for each register i of a Vec<T>. It is written out, not looped: with constant
// indices the compiler keeps a Vec in registers from its first pass on, which builds twice as fast.
// clang-format off
#define FL_REGISTER(k, ...) if constexpr (kRegisters<T> > k) { constexpr int i = k; __VA_ARGS__; }
#define FL_EACH_REGISTER(...)                              \
  static_assert(kRegisters<T> <= 8);                       \
  FL_REGISTER(0, __VA_ARGS__) FL_REGISTER(1, __VA_ARGS__)  \
  FL_REGISTER(2, __VA_ARGS__) FL_REGISTER(3, __VA_ARGS__)  \
  FL_REGISTER(4, __VA_ARGS__) FL_REGISTER(5, __VA_ARGS__)  \
  FL_REGISTER(6, __VA_ARGS__) FL_REGISTER(7, __VA_ARGS__)
// clang-format on
#define FL_RETURN_EACH(Result, ...)              \
  Result result;                                 \
  FL_EACH_REGISTER(result.raw[i] = __VA_ARGS__); \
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
    auto joined = a.raw[0];
    FL_EACH_REGISTER(if (i > 0) joined = isa::either(joined, a.raw[i]));
    return isa::any(joined);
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
  FL_INLINE Vec(Packet packet) { FL_EACH_REGISTER(raw[i] = packet); }
  FL_INLINE Vec(double x) : Vec(ei::pset1<Packet>(static_cast<S>(x))) {}

  static FL_INLINE Vec load(const S* from) {
    FL_RETURN_EACH(Vec, ei::ploadu<Packet>(from + i * kEach));
  }
  FL_INLINE void store(S* to) const { FL_EACH_REGISTER(ei::pstoreu(to + i * kEach, raw[i])); }
  // The first `count` lanes of a single register; no other memory is touched.
  static FL_INLINE Vec load(const T* from, int count, Vec fill) {
    return isa::load_first(from, count, fill.raw[0]);
  }
  FL_INLINE void store(T* to, int count) const { isa::store_first(to, count, raw[0]); }
  // Lane k is lane_at(k).
  template <class LaneAt>
  static FL_INLINE Vec from_lanes(const LaneAt& lane_at) {
    const auto packet = [&]<int... k>(int first, std::integer_sequence<int, k...>)
                            FL_ALWAYS { return Packet{lane_at(first + k)...}; };
    FL_RETURN_EACH(Vec, packet(i * kEach, std::make_integer_sequence<int, kEach>()));
  }
  FL_INLINE S operator[](int lane) const { return raw[lane / kEach][lane % kEach]; }

#define FL_UNARY(name, packet_function) \
  friend FL_INLINE Vec name(Vec a) { FL_RETURN_EACH(Vec, packet_function(a.raw[i])); }
#define FL_BINARY(Result, name, packet_function)                 \
  friend FL_INLINE Result name(Vec a, Vec b) {                   \
    FL_RETURN_EACH(Result, packet_function(a.raw[i], b.raw[i])); \
  }
#define FL_OPERATOR(op) \
  friend FL_INLINE Vec operator op(Vec a, Vec b) { FL_RETURN_EACH(Vec, a.raw[i] op b.raw[i]); }
  FL_UNARY(operator-, -)
  FL_UNARY(abs, ei::pabs)
  FL_UNARY(sqrt, ei::psqrt)
  FL_UNARY(rint, ei::print)
  FL_OPERATOR(+)
  FL_OPERATOR(-)
  FL_OPERATOR(*)
  FL_OPERATOR(/)
  FL_BINARY(Vec, pow, ei::generic_pow)
  // A NaN in `a` comes through on every instruction set. One in `b` may not.
  FL_BINARY(Vec, min, isa::min)
  FL_BINARY(Vec, max, isa::max)
  FL_BINARY(Vec, copysign, isa::copysign<S>)
  // isa.hpp has the arguments that these take.
  FL_BINARY(Vec, scale, isa::scale)
  FL_UNARY(two_to, isa::two_to<S>)
  FL_UNARY(first_factor, isa::first_factor<S>)
  FL_UNARY(second_factor, isa::second_factor<S>)
  // As in C, only != holds for a NaN.
  FL_BINARY(M, operator<, isa::less)
  FL_BINARY(M, operator<=, isa::less_equal)
  FL_BINARY(M, operator==, isa::equal)
  FL_BINARY(M, operator!=, isa::unequal)
#undef FL_UNARY
#undef FL_BINARY
#undef FL_OPERATOR
  friend FL_INLINE M operator>(Vec a, Vec b) { return b < a; }
  friend FL_INLINE M operator>=(Vec a, Vec b) { return b <= a; }
  FL_INLINE Vec& operator+=(Vec b) { return *this = *this + b; }
  FL_INLINE Vec& operator-=(Vec b) { return *this = *this - b; }
  FL_INLINE Vec& operator*=(Vec b) { return *this = *this * b; }
  // a b + c, rounded once where the instruction set can.
  friend FL_INLINE Vec fma(Vec a, Vec b, Vec c) {
    FL_RETURN_EACH(Vec, ei::pmadd(a.raw[i], b.raw[i], c.raw[i]));
  }
  // x = mantissa 2^power, with the mantissa in [0.75, 1.5), for a positive normal x.
  friend FL_INLINE void split_normal(Vec x, Vec& mantissa, Vec& power) {
    FL_EACH_REGISTER(isa::split_normal<S>(x.raw[i], mantissa.raw[i], power.raw[i]));
  }
  // The same for any x.
  friend FL_INLINE void split(Vec x, Vec& mantissa, Vec& power) {
    using Limits = std::numeric_limits<S>;
    if (isa::kHasExponents || any(!((x >= Limits::min()) & (x <= Limits::max())))) [[unlikely]] {
      FL_EACH_REGISTER(isa::split<S>(x.raw[i], mantissa.raw[i], power.raw[i]));
    } else {
      split_normal(x, mantissa, power);
    }
  }
};

// In pairs, which keeps the chain of additions short.
template <class T, int kFirst = 0, int kCount = kRegisters<T>>
FL_INLINE Vec<Scalar<T>> sum_registers(const Vec<T>& a) {
  constexpr int kHalf = kCount / 2;
  if constexpr (kCount == 1) {
    return a.raw[kFirst];
  } else {
    return sum_registers<T, kFirst, kHalf>(a) + sum_registers<T, kFirst + kHalf, kCount - kHalf>(a);
  }
}

template <class T>
FL_INLINE Scalar<T> sum_lanes(Vec<T> a) {
  return ei::predux(sum_registers(a).raw[0]);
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
using Doubles = Unrolled<double, kLanes<T> / kLanes<double>>;
template <class T>
using Wide = Vec<Doubles<T>>;

template <class T>
FL_INLINE Wide<T> widen(Vec<T> x) {
  if constexpr (kIsFloat<T>) {
    Wide<T> wide;
    FL_EACH_REGISTER(wide.raw[2 * i] = isa::widen_low(x.raw[i]));
    FL_EACH_REGISTER(wide.raw[2 * i + 1] = isa::widen_high(x.raw[i]));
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

// Calls body(std::true_type) or body(std::false_type), so that a loop is compiled for each.
template <class Body>
FL_INLINE void either(bool flag, const Body& body) {
  flag ? body(std::true_type()) : body(std::false_type());
}

// Calls body(k) for k from 0 to N - 1, as constants. An array of vectors that is indexed by a loop,
// even an unrolled one, may be left in memory.
template <int N, class Body>
FL_INLINE void for_each_constant(const Body& body) {
  [&]<int... k>(std::integer_sequence<int, k...>) FL_ALWAYS {
    (body(std::integral_constant<int, k>()), ...);
  }(std::make_integer_sequence<int, N>());
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

}  // namespace fusedloss
