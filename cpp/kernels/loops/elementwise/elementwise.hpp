// The one loop for losses of independent samples.
#pragma once

#include "kernels/loops/elementwise/along_vector.hpp"
#include "kernels/loops/elementwise/block.hpp"
#include "kernels/loops/linear/narrow.hpp"

namespace fusedloss {

template <class Loss>
FL_INLINE Loss make_loss(const Job& job) {
  if constexpr (std::is_empty_v<typename Loss::Options>) {
    return Loss();
  } else {
    return Loss(options_of<typename Loss::Options>(job));
  }
}

// A vector of targets, in the form that the loss takes.
template <class Loss, class T>
FL_INLINE auto load_target(const Scalar<T>* first, const Scalar<T>* last) {
  if constexpr (Loss::kTargets == 1) {
    return Vec<T>::load(first);
  } else {
    return Bounds<T>{Vec<T>::load(first), Vec<T>::load(last)};
  }
}

// What a loop may take for granted. A plain call has the usual options, and no weights, upstream or
// values. A hoisted one is such a call whose last output is a scalar.
enum class Form { kAny, kPlain, kHoisted };

// The baseline does without those two loops, and so does a loss whose arithmetic hides the
// branches.
template <class Loss>
constexpr bool kHasPlainLoop = isa::kHasFma && Loss::kCost < 0.65;
template <class Loss>
constexpr bool kHasHoistedLoop = kHasPlainLoop<Loss> && Loss::kHoistsLast;

// `T` is a group of float or double registers.
template <template <class> class LossOf, class T,
          class = std::make_integer_sequence<int, LossOf<T>::kOutputs.size()>>
class Elementwise;

template <template <class> class LossOf, class T, int... kOutput>
class Elementwise<LossOf, T, std::integer_sequence<int, kOutput...>> {
  using S = Scalar<T>;
  using V = Vec<T>;
  using Loss = LossOf<T>;
  static constexpr int P = sizeof...(kOutput), W = kLanes<T>;

 public:
  static double evaluate(const Block<S>& block) {
    if (block.want == Want::kCurvature) {
      return Elementwise<LossOf, HalfGroup<S>>::template run<Want::kCurvature, Form::kAny>(block);
    }
    // To keep it small, the baseline takes a value from the gradient's loop.
    constexpr Want kForValue = isa::kHasFma ? Want::kValue : Want::kGrad;
    return block.want == Want::kGrad ? run_fastest<Want::kGrad>(block)
                                     : run_fastest<kForValue>(block);
  }

  template <Want kWant, Form kForm>
  [[gnu::noinline]] FL_FLATTEN static double run(const Block<S>& block) {
    constexpr bool kPlain = kForm != Form::kAny, kHoisted = kForm == Form::kHoisted;
    constexpr bool kDifferentiates = kWant >= Want::kGrad;
    Loss loss = make_loss<Loss>(block.job);
    if constexpr (kPlain) loss.make_plain();
    // Copies, because a vector store may alias anything that is reached through `block`.
    const V scale = block.grad_scale;
    const S* const weights = kPlain ? nullptr : block.weights;
    const S* const upstream = kPlain || kWant != Want::kGrad ? nullptr : block.upstream;
    S* const values = kPlain ? nullptr : block.values;
    const S *const target = block.targets[0], *const last = block.targets[Loss::kTargets - 1];
    const S* const outputs[] = {block.outputs[kOutput]...};
    S* const grads[] = {(block.want >= Want::kGrad ? block.grads[kOutput] : nullptr)...};
    S* const curvatures[] = {block.curvatures[kOutput]...};
    const Index count = block.count, ahead = block.ahead;

    const S hoisted = kHoisted ? *outputs[P - 1] : 0;
    constexpr int kArrays = kHoisted ? P - 1 : P;  // of the outputs

    Wide<S> total = 0, hoisted_grad = 0;
    for (Index start = 0; start < count; start += kBlock<S>) {
      Wide<S> sum = 0;
      for (Index i = start, end = std::min(count, start + kBlock<S>); i < end; i += W) {
        if (ahead) {
          prefetch(target + i + ahead);
          FL_UNROLL for (int p = 0; p < kArrays; ++p) prefetch(outputs[p] + i + ahead);
          if (weights) prefetch(weights + i + 2 * ahead);  // they are checked a span early
          FL_UNROLL for (S* const grad : grads) {
            if (kDifferentiates && (kForm == Form::kPlain || grad)) prefetch(grad + i + ahead);
          }
        }
        const auto y = load_target<Loss, T>(target + i, last + i);
        const V x[] = {(kOutput < kArrays ? V::load(outputs[kOutput] + i) : V(hoisted))...};
        const V weight = weights ? V::load(weights + i) : 1;
        if (gives_up(loss, y, x, weight)) [[unlikely]] {
          if (!kHoisted) return kNaN;
          total = kNaN;  // GCC hoists nothing over a return
        }
        Terms<T, P> terms = loss(y, x[kOutput]...);
        // Only the weight masks: an upstream gradient of 0 leaves a NaN as it is.
        const auto masked = [&](V term)
                                FL_ALWAYS { return weights ? keep(weight != 0, term) : term; };
        const V value = weights ? masked(weight * terms.value) : terms.value;
        sum += widen(sum_registers(value));
        if (values) value.store(values + i);
        if constexpr (kDifferentiates) {
          V factor = weights ? scale * weight : scale;
          if (upstream) factor *= V::load(upstream + i);
          const auto store = [&](V term, S* result) FL_ALWAYS {
            if (kForm == Form::kPlain || result) masked(factor * term).store(result + i);
          };
          for_each_constant<kArrays>([&](auto p) FL_ALWAYS { store(terms.grad[p], grads[p]); });
          if (kHoisted) hoisted_grad += widen(sum_registers(scale * terms.grad[P - 1]));
          if constexpr (kWant == Want::kCurvature) {
            (store(terms.curvature[kOutput], curvatures[kOutput]), ...);
          }
        }
      }
      total += sum;
    }
    if (kHoisted) *block.hoisted_grad = sum_lanes(hoisted_grad);
    return sum_lanes(total);
  }

 private:
  template <Want kWant>
  static FL_INLINE double run_fastest(const Block<S>& block) {
    if constexpr (kHasHoistedLoop<Loss>) {
      if (block.hoisted_grad) return run<kWant, Form::kHoisted>(block);
    }
    if constexpr (kHasPlainLoop<Loss>) {
      const bool wants_all = kWant == Want::kValue || (block.grads[kOutput] && ...);
      if (wants_all && !block.weights && !block.upstream && !block.values &&
          make_loss<Loss>(block.job).is_plain()) {
        return run<kWant, Form::kPlain>(block);
      }
    }
    return run<kWant, Form::kAny>(block);
  }

  // Whether a sample that counts is bad, or needs double.
  static FL_INLINE bool gives_up([[maybe_unused]] const Loss& loss, [[maybe_unused]] auto y,
                                 [[maybe_unused]] const V (&x)[P], V weight) {
    [[maybe_unused]] const auto counts = [&](Mask<T> found) FL_ALWAYS {
      return any(found) && any(found & (weight != 0));
    };
    if constexpr (Loss::kTargets > 1) {
      if (counts(Loss::invalid_target(y))) return true;
    } else if constexpr (Loss::kSupport.rule != nullptr) {
      if (counts(outside(Loss::kSupport, y))) return true;
    }
    if constexpr (Loss::kOutputRule != nullptr) {
      if (counts(loss.invalid(x[P - 1]))) return true;
    }
    if constexpr (kIsFloat<S> && requires { loss.needs_double(y, x[kOutput]...); }) {
      if (counts(loss.needs_double(y, x[kOutput]...))) return true;
    }
    return false;
  }

  static FL_INLINE void prefetch(const S* group) {
    FL_UNROLL for (int lane = 0; lane < W; lane += 64 / sizeof(S)) {
      __builtin_prefetch(group + lane, 0, 3);
    }
  }
};

template <class Loss>
void flag_targets(const Block<double>& block) {
  for (Index i = 0; i < block.count; i += kLanes<double>) {
    const auto y = load_target<Loss, double>(block.targets[0] + i, block.targets[1] + i);
    keep(Loss::invalid_target(y), 1).store(block.values + i);
  }
}

template <class Loss>
void flag_outputs(const Block<double>& block) {
  const Loss loss = make_loss<Loss>(block.job);
  const double* const outputs = block.outputs[block.job.output_count - 1];
  for (Index i = 0; i < block.count; i += kLanes<double>) {
    keep(loss.invalid(Vec<double>::load(outputs + i)), 1).store(block.values + i);
  }
}

template <class Loss>
constexpr BlockEvaluator evaluator_of(double (*in_float)(const Block<float>&),
                                      double (*in_double)(const Block<double>&)) {
  BlockEvaluator evaluator = {
      .in_float = in_float, .in_double = in_double, .cost = Loss::kCost, .support = Loss::kSupport};
  if constexpr (Loss::kTargets > 1) evaluator.flag_targets = flag_targets<Loss>;
  if constexpr (Loss::kOutputRule != nullptr) evaluator.flag_outputs = flag_outputs<Loss>;
  return evaluator;
}

template <const BlockEvaluator& kEvaluator>
constexpr Loop kLoopOf = {
    .subnormals = Subnormals::kKeep,
    .weigh = [](const Pass& pass) { return weigh_blocks(pass, kEvaluator); },
    .evaluate = [](const Pass& pass) { return evaluate_blocks(pass, kEvaluator); }};

// The longest formulas run best on half a group, since a whole one only spills more registers. On
// the baseline, others give up a little speed for a shorter build.
template <class Loss, class S>
using GroupFor =
    std::conditional_t<(Loss::kCost > (isa::kHasFma ? 2.2 : 0.65)), HalfGroup<S>, Group<S>>;

// Null in float for the longer formulas, whose second derivatives would lose too many digits.
template <template <class> class LossOf, class S>
constexpr double (*along_vector())(const Block<S>&) {
  constexpr bool kIsShort = kHasPlainLoop<LossOf<S>>;
  if constexpr (kIsFloat<S> && !kIsShort) {
    return nullptr;
  } else {
    using G = std::conditional_t<kIsFloat<S>, Group<S>, HalfGroup<S>>;
    return Elementwise<AlongVector<LossOf>::template Loss, G>::template run<Want::kGrad,
                                                                            Form::kAny>;
  }
}

// The kernel of a loss that terms.hpp describes.
template <template <class> class LossOf>
KernelEntry elementwise(const char* name) {
  using Loss = LossOf<double>;
  static constexpr BlockEvaluator kEvaluator = [] {
    BlockEvaluator evaluator =
        evaluator_of<Loss>(Elementwise<LossOf, GroupFor<Loss, float>>::evaluate,
                           Elementwise<LossOf, GroupFor<Loss, double>>::evaluate);
    if constexpr (kHasHoistedLoop<Loss>) {
      evaluator.hoists_last = [](const Job& job) { return make_loss<Loss>(job).is_plain(); };
    }
    return evaluator;
  }();
  static constexpr BlockEvaluator kAlongVector =
      evaluator_of<Loss>(along_vector<LossOf, float>(), along_vector<LossOf, double>());

  Signature signature = {
      .name = name, .operands = {}, .options = {.numbers = Loss::Options::kNames}};
  constexpr int P = Loss::kOutputs.size();
  static_assert(P < std::ssize(signature.operands));
  for (int p = 0; p < P; ++p) signature.operands[p].name = Loss::kOutputs[p];
  signature.operands[P - 1].support.rule = Loss::kOutputRule;
  signature.operands[P] = {.name = "target",
                           .role = Role::kTarget,
                           .content = Loss::kContent,
                           .support = Loss::kSupport,
                           .columns = Loss::kTargets};
  return {.signature = signature,
          .run = run_loop<kLoopOf<kEvaluator>>,
          .after_layer = run_after_layer<kLoopOf<kEvaluator>>,
          .along_vector = run_loop<kLoopOf<kAlongVector>>,
          .along_vector_after_layer = run_after_layer<kLoopOf<kAlongVector>>};
}

// `elementwise<WithFixed<Free>::Loss>` is the kernel whose last output is an option instead.
template <template <class> class Free>
struct WithFixed {
  template <class T>
  using Loss = Fixed<Free<T>>;
};

}  // namespace fusedloss
