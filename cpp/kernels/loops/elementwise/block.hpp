// Plain arrays of samples. Whatever a call's types and strides, a loss sees only these.
#pragma once

#include "kernels/loops/passes.hpp"

namespace fusedloss {

// Small enough that a block of every array stays in the first-level cache.
template <class T>
constexpr Index kBlock = 4096 / sizeof(T);

// How many registers of samples go through a formula side by side.
constexpr int kUnroll = isa::kHasFma ? 4 : 2;
template <class T>
using Group = Unrolled<T, kUnroll>;
// For the curvature and the Hessian, whose loops then build in half the time.
template <class T>
using HalfGroup = Unrolled<T, kUnroll / 2>;

// A pointer is null where the call has no such array.
template <class T>
struct Block {
  Block(const Job& job, Shelf& shelf, double grad_scale)
      : job(job), shelf(shelf), want(job.want), grad_scale(grad_scale) {}

  const Job& job;
  Shelf& shelf;
  Want want;
  double grad_scale;
  Index count;      // of whole groups: the tail of a chunk is padded with samples of weight 0
  Index ahead = 0;  // how many samples ahead to prefetch, if the arrays are not in cache
  const T *weights, *upstream;
  T* values;
  const T* targets[kMaxTargets];
  const T* outputs[kMaxOutputs];
  T* grads[kMaxOutputs];
  T* curvatures[kMaxOutputs];
  // If not null, the last output is one number for all samples, and its gradient is summed here.
  double* hoisted_grad = nullptr;
};

// A loss, as the element-wise loop calls it.
struct BlockEvaluator {
  // Each writes the block's results and returns the sum of its weighted values. It may give up and
  // return NaN, for a sample that is bad or that needs double.
  double (*in_float)(const Block<float>&);  // may be null
  double (*in_double)(const Block<double>&);
  double cost;  // nanoseconds a sample
  Support support = {};
  // For the rules that `support` cannot state. Each sets a block's values to 1 for the samples
  // whose target, or whose last output, is an error, and to 0 for the others.
  void (*flag_targets)(const Block<double>&) = nullptr;
  void (*flag_outputs)(const Block<double>&) = nullptr;
  // Whether, with these options, a block with no weights, upstream or values may have
  // `hoisted_grad`.
  bool (*hoists_last)(const Job&) = nullptr;
};

// The two passes of a Loop.
Totals weigh_blocks(const Pass& pass, const BlockEvaluator& evaluator);
Totals evaluate_blocks(const Pass& pass, const BlockEvaluator& evaluator);

}  // namespace fusedloss
