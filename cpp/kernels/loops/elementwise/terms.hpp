// What the header of a loss of independent samples supplies: a class template over the vector
// types, derived from ElementwiseLoss, with
//
//   kOutputs               the names of its outputs
//   kCost                  rough nanoseconds a float sample on AVX-512, for sizing chunks
//   operator()             (target, outputs...) to Terms; whatever a call does not need is dropped
//
// and, where the defaults below do not suit,
//
//   kSupport, kContent     which targets are valid, and whether they promote the arithmetic
//   kTargets               2 for a target of Bounds, with `invalid_target` for its rule
//   Options                made by FL_OPTIONS, with a constructor that takes them
//   kOutputRule, invalid   the values of the last output that are an error
//   is_plain, make_plain   whether the options are the usual ones, and those as constants
//   kHoistsLast            whether a scalar last output gets a loop of its own, which does that
//                          output's arithmetic once. It suits a cheap formula with no branches.
//   needs_double           (target, outputs...) to the samples that float would get wrong. Those
//                          whose value merely overflows need no mention.
#pragma once

#include <array>
#include <bit>

#include "kernels/loops/signature.hpp"

namespace fusedloss {

template <class T, int P>
struct Terms {
  Vec<T> value;
  Vec<T> grad[P];
  Vec<T> curvature[P];              // the diagonal of the Fisher information
  Vec<T> hessian[P * (P + 1) / 2];  // the lower triangle, by rows: 00, 10, 11, 20, 21, 22
};

template <class T>
struct Bounds {
  Vec<T> lower, upper;
};

struct ElementwiseLoss {
  using Options = NoOptions;
  static constexpr Support kSupport = kAnyReal;
  static constexpr Content kContent = Content::kReal;
  static constexpr int kTargets = 1;
  static constexpr const char* kOutputRule = nullptr;
  static constexpr bool kHoistsLast = false;
  bool is_plain() const { return true; }
  void make_plain() {}
};

// A loss whose last output is replaced by an option. `Free` has
//
//   FixedOptions           made by FL_OPTIONS, with that one option
//   Parameter              whatever the terms need of it. Parameter::fixed(option) makes one. If
//                          the loss has needs_double, its member `log` stands in for the output.
//   terms                  (target, the other outputs..., Parameter) to Terms; static
template <class Free>
struct Fixed : ElementwiseLoss {
  using Options = typename Free::FixedOptions;
  static constexpr int P = Free::kOutputs.size() - 1;
  static constexpr auto kOutputs = [] {
    std::array<const char*, P> names;
    for (int p = 0; p < P; ++p) names[p] = Free::kOutputs[p];
    return names;
  }();
  static constexpr Support kSupport = Free::kSupport;
  static constexpr Content kContent = Free::kContent;
  static constexpr int kTargets = Free::kTargets;
  static constexpr double kCost = Free::kCost * 0.7;
  typename Free::Parameter parameter;

  FL_INLINE explicit Fixed(Options options)
      : parameter(Free::Parameter::fixed(std::bit_cast<double>(options))) {}

  template <class T, class... V>
  FL_INLINE Terms<T, P> operator()(auto y, Vec<T> first, V... others) const {
    const auto all = Free::terms(y, first, others..., parameter);
    Terms<T, P> terms;
    terms.value = all.value;
    for_each_constant<P>([&](auto p) FL_ALWAYS {
      terms.grad[p] = all.grad[p];
      terms.curvature[p] = all.curvature[p];
    });
    for_each_constant<P*(P + 1) / 2>([&](auto i) FL_ALWAYS { terms.hessian[i] = all.hessian[i]; });
    return terms;
  }

  template <class Y, class V, class... Rest>
    requires requires(Y y, V first, Rest... others) {
      Free::needs_double(y, first, others..., first);
    }
  FL_INLINE auto needs_double(Y y, V first, Rest... others) const {
    return Free::needs_double(y, first, others..., parameter.log);
  }

  static FL_INLINE auto invalid_target(auto y) { return Free::invalid_target(y); }
};

}  // namespace fusedloss
