// What a loss header supplies. A loss is a class template over float and double, with
//
//   kOutputs, kCost        its number of outputs; rough nanoseconds a float sample on AVX-512
//   a constructor          from the options that its Python class lists
//   operator()             (target, outputs...) to Terms; whatever a call does not need is dropped
//   kSupport, unsupported  the targets that are an error, if there are any
//   invalid                the values of the last output that are an error, if there are any
//   is_plain, make_plain   whether the options are the usual ones, and those as constants
//   needs_double           the samples that are beyond the range of float, if kNeedsDouble
#pragma once

#include <array>

#include "kernels/vec.hpp"

namespace fusedloss {

template <class T, int P>
struct Terms {
  Vec<T> value;
  std::array<Vec<T>, P> grad, curvature;
};

// The defaults: any real target, and no options.
template <class T>
struct LossBase {
  static constexpr const char* kSupport = "real";
  static constexpr bool kClassTarget = false, kNeedsDouble = false;
  LossBase() = default;
  explicit LossBase(const double*) {}
  static bool is_plain(const double*) { return true; }
  void make_plain() {}
};

// For losses whose target is a count, whole or not. NaN is not an error.
template <class T>
struct CountBase : LossBase<T> {
  static constexpr const char* kSupport = "finite and not negative";
  using LossBase<T>::LossBase;
  static FL_INLINE Mask<T> unsupported(Vec<T> y) { return (y < 0) | (y == kInf); }
};

// A loss whose last output is replaced by its first option. `Free` has a struct `Parameter`, made
// from that output or by Parameter::fixed(option), and a function `terms` that takes one last.
template <class Free>
struct Fixed : Free::Base {
  static constexpr int kOutputs = Free::kOutputs - 1;
  static constexpr double kCost = Free::kCost * 0.7;
  static constexpr bool kNeedsDouble = Free::kNeedsDouble;
  typename Free::Parameter parameter;

  FL_INLINE explicit Fixed(const double* options) : parameter(Free::Parameter::fixed(options[0])) {}

  template <class T, class... V>
  FL_INLINE Terms<T, kOutputs> operator()(Vec<T> y, V... outputs) const {
    const auto all = Free::terms(y, outputs..., parameter);
    Terms<T, kOutputs> terms;
    terms.value = all.value;
    for (int p = 0; p < kOutputs; ++p)
      terms.grad[p] = all.grad[p], terms.curvature[p] = all.curvature[p];
    return terms;
  }

  template <class... V>
  FL_INLINE auto needs_double(V... v) const {
    return Free::needs_double(v..., parameter.log);
  }
};

}  // namespace fusedloss
