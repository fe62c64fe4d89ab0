// Feeds the element-wise loop. Whatever the arrays' types and strides, it sees plain blocks.
#pragma once

#include "kernels/samples.hpp"

namespace fusedloss {

// Small enough that a block of every array stays in the first-level cache.
template <class T>
constexpr Index kBlock = 2048 / sizeof(T);

// How many registers of samples go through a formula side by side.
constexpr int kAbreast = isa::kFuses ? 4 : 2;

// `count` is a whole number of such groups: the tail of a chunk is padded with samples of weight 0.
// A pointer is null where the call has no such array.
template <class T>
struct Block {
  Block(const Job& job, double grad_scale) : job(job), grad_scale(grad_scale) {}
  const Job& job;
  double grad_scale;
  Index first, count;
  Index ahead = 0;  // how many samples ahead to prefetch, if the arrays are not in cache
  const T* weights;
  T* values;
  const T* inputs[1 + kMaxOutputs];  // the target, then the outputs
  T* grads[kMaxOutputs];
  T* curvatures[kMaxOutputs];
};

struct BlockEvaluator {
  void (*in_float)(const Block<float>&, Totals&);
  void (*in_double)(const Block<double>&, Totals&);
  double cost;  // nanoseconds a sample
};

Totals run_blocks(const Job& job, Runtime& runtime, const BlockEvaluator& evaluator);

}  // namespace fusedloss
