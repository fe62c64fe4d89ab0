// The one loop for losses of independent samples.
#pragma once

#include <tuple>

#include "kernels/blocks.hpp"
#include "kernels/terms.hpp"

namespace fusedloss {

template <template <class> class Loss, class S>
class Elementwise {
  using T = Several<S, kAbreast>;
  static constexpr int P = Loss<T>::kOutputs, W = kLanes<T>;
  using V = Vec<T>;
  using Sample = std::array<V, P + 1>;  // the target, then the outputs

 public:
  static void evaluate(const Block<S>& block, Totals& totals) {
    const Want want = block.job.want;
    if (want == Want::kCurvature) return run<Want::kCurvature, false>(block, totals);
    // The commonest call has a loop of its own, with no branches. The baseline does without.
    const bool plain = isa::kFuses && !block.weights && !block.values &&
                       Loss<T>::is_plain(block.job.settings->options);
    if (want != Want::kGrad)
      return plain ? run<Want::kValue, true>(block, totals)
                   : run<Want::kValue, false>(block, totals);
    const bool all = std::find(block.grads, block.grads + P, nullptr) == block.grads + P;
    plain&& all ? run<Want::kGrad, true>(block, totals) : run<Want::kGrad, false>(block, totals);
  }

 private:
  template <Want kWant, bool kPlain>
  FL_FLATTEN static void run(const Block<S>& block, Totals& totals) {
    const double* options = block.job.settings->options;
    Loss<T> loss(options);
    if constexpr (kPlain) loss.make_plain();
    const V scale = block.grad_scale;
    // Copies, because a vector store may alias anything that is reached through `block`.
    const S* const weights = kPlain ? nullptr : block.weights;
    S* const values = kPlain ? nullptr : block.values;
    const auto inputs = first<P + 1>(block.inputs);
    const auto grads = first<P>(block.grads), curvatures = first<P>(block.curvatures);
    const Index ahead = block.ahead;

    Wide<S> total = 0;
    for (Index start = 0; start < block.count; start += kBlock<S>) {
      Wide<S> sum = 0;
      for (Index i = start, end = std::min(block.count, start + kBlock<S>); i < end; i += W) {
        if (ahead) {
          FL_UNROLL for (int p = 0; p <= P; ++p) prefetch(inputs[p] + i + ahead);
          if (weights) prefetch(weights + i + ahead);
          FL_UNROLL for (int p = 0; p < P * (kWant >= Want::kGrad); ++p) if (kPlain || grads[p])
              prefetch(grads[p] + i + ahead);
        }
        const Sample sample = load(inputs, i);
        const V weight = weights ? V::load(weights + i) : 1;
        if (rejects(loss, sample, weight)) [[unlikely]] {
          return report_from(block, i, totals);
        }
        Terms<T, P> terms = std::apply(loss, sample);
        if constexpr (kIsFloat<T> && Loss<T>::kNeedsDouble)
          redo_in_double(loss, options, sample, terms);
        const auto weighted = [&](V x) FL_ALWAYS { return weights ? times_or_zero(weight, x) : x; };
        const V value = weighted(terms.value);
        sum += widen(mean_of_registers(value));
        if (values) value.store(values + i);
        FL_UNROLL for (int p = 0; p < P; ++p) {
          if (kWant >= Want::kGrad && (kPlain || grads[p]))
            weighted(scale * terms.grad[p]).store(grads[p] + i);
          if (kWant == Want::kCurvature) weighted(terms.curvature[p]).store(curvatures[p] + i);
        }
      }
      total += sum;
    }
    totals.value += sum_lanes(total) * kAbreast;
  }

  // A mean, because a sum could overflow a float that the double total would hold.
  static FL_INLINE Vec<S> mean_of_registers(V x) {
    Vec<S> mean = part_of(x, 0) * (1.0 / kAbreast);
    FL_UNROLL for (int i = 1; i < kAbreast; ++i) mean = fma(part_of(x, i), 1.0 / kAbreast, mean);
    return mean;
  }

  static FL_INLINE void prefetch(const S* group) {
    FL_UNROLL for (int lane = 0; lane < W; lane += 64 / sizeof(S))
        __builtin_prefetch(group + lane, 0, 3);
  }

  template <int N, class Pointer>
  static FL_INLINE std::array<Pointer, N> first(const Pointer* pointers) {
    std::array<Pointer, N> copy;
    for (int p = 0; p < N; ++p) copy[p] = pointers[p];
    return copy;
  }

  template <class Pointers>
  static FL_INLINE Sample load(const Pointers& inputs, Index i) {
    Sample sample;
    FL_UNROLL for (int p = 0; p <= P; ++p) sample[p] = V::load(inputs[p] + i);
    return sample;
  }

  static constexpr bool kChecksTarget = requires(V y) { Loss<T>::unsupported(y); };
  static constexpr bool kChecksOutput = requires(Loss<T> loss, V x) { loss.invalid(x); };

  static FL_INLINE bool rejects(const Loss<T>& loss, const Sample& sample, V weight) {
    [[maybe_unused]] const auto counts = [&](Mask<T> bad) FL_ALWAYS {
      return any(bad) && any(bad & (weight != 0));
    };
    if constexpr (kChecksTarget) {
      if (counts(loss.unsupported(sample[0]))) return true;
    }
    if constexpr (kChecksOutput) return counts(loss.invalid(sample[P]));
    return false;
  }

  // Reports the bad samples from i on. Nothing there has been overwritten by work in place.
  [[gnu::cold, gnu::noinline]] static void report_from(const Block<S>& block, Index i,
                                                       Totals& totals) {
    const Loss<T> loss(block.job.settings->options);
    for (; i < block.count; ++i) {
      if (block.weights && block.weights[i] == 0) continue;
      [[maybe_unused]] const auto check = [&](Argument argument, S x, Mask<T> bad) {
        if (any(bad)) report(totals, block.job, argument, block.first + i, x);
      };
      [[maybe_unused]] const S y = block.inputs[0][i], last = block.inputs[P][i];
      if constexpr (kChecksTarget) check(Argument::kTarget, y, loss.unsupported(y));
      if constexpr (kChecksOutput) check(Argument::kLastOutput, last, loss.invalid(last));
    }
  }

  static FL_INLINE void redo_in_double(const Loss<T>& loss, const double* options,
                                       const Sample& sample, Terms<T, P>& terms) {
    const Mask<T> extreme = std::apply([&](auto... v) { return loss.needs_double(v...); }, sample);
    if (!any(extreme)) [[likely]]
      return;
    const Terms<T, P> exact = in_double(options, sample);
    terms.value = select(extreme, exact.value, terms.value);
    for (int p = 0; p < P; ++p) {
      terms.grad[p] = select(extreme, exact.grad[p], terms.grad[p]);
      terms.curvature[p] = select(extreme, exact.curvature[p], terms.curvature[p]);
    }
  }

  [[gnu::cold, gnu::noinline]] static Terms<T, P> in_double(const double* options, Sample sample) {
    const Loss<double> loss(options);
    std::array<Wide<T>, P + 1> inputs;
    Terms<Doubles<T>, P> wide;
    for (int p = 0; p <= P; ++p) inputs[p] = widen(sample[p]);
    _Pragma("GCC unroll 1") for (int i = 0; i < kRegisters<Doubles<T>>; ++i) {
      const auto part = std::apply([&](auto... x) { return loss(part_of(x, i)...); }, inputs);
      wide.value.raw[i] = part.value.raw[0];
      for (int p = 0; p < P; ++p)
        wide.grad[p].raw[i] = part.grad[p].raw[0],
        wide.curvature[p].raw[i] = part.curvature[p].raw[0];
    }
    Terms<T, P> terms;
    terms.value = narrow<T>(wide.value);
    for (int p = 0; p < P; ++p)
      terms.grad[p] = narrow<T>(wide.grad[p]), terms.curvature[p] = narrow<T>(wide.curvature[p]);
    return terms;
  }
};

template <template <class> class Loss>
Totals run_elementwise(const Job& job, Runtime& runtime) {
  return run_blocks(job, runtime,
                    {Elementwise<Loss, float>::evaluate, Elementwise<Loss, double>::evaluate,
                     Loss<float>::kCost});
}

template <template <class> class Loss>
constexpr KernelEntry elementwise(const char* name) {
  return {name, Family::kElementwise, Loss<float>::kSupport, Loss<float>::kClassTarget,
          guarded<run_elementwise<Loss>>};
}

}  // namespace fusedloss
