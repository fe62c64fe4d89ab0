// Compiles the losses that have rows.
#include "kernels/entries.hpp"
#include "kernels/losses/argmax.hpp"
#include "kernels/losses/cross_entropy.hpp"
#include "kernels/losses/gaussian_mixture.hpp"
#include "kernels/losses/softmax.hpp"
#include "kernels/rowwise/rows.hpp"

namespace fusedloss {
namespace {

Totals weigh_classes(const Job& job, const Schedule& schedule) {
  const bool divides = job.divisor == 0 || job.want == Want::kWeight;
  if (!job.probabilities)
    return divides || job.weight.data ? weigh_labels(job, schedule) : kNoTotals;
  if (!divides || !job.settings->class_weights) return weigh(job, schedule);
  // A row's weight depends on all of its target. A value call finds it, and needs no real logits.
  Job value = job;
  value.want = Want::kValue, value.outputs[0] = job.target, value.values.data = nullptr;
  return job.in_double ? run_rows<CrossEntropy<double>, double>(value, schedule, 0)
                       : run_rows<CrossEntropy<float>, float>(value, schedule, 0);
}

}  // namespace

Totals run_cross_entropy(const Job& job, Runtime& runtime) {
  return run_rowwise<CrossEntropy, weigh_classes>(job, runtime);
}

Totals run_softmax(const Job& job, Runtime& runtime) {
  return run_rowwise<Softmax, weigh>(job, runtime);
}

Totals run_argmax(const Job& job, Runtime& runtime) {
  return run_rowwise<Argmax, weigh>(job, runtime);
}

Totals run_gaussian_mixture(const Job& job, Runtime& runtime) {
  return run_rowwise<GaussianMixture, weigh>(job, runtime);
}

}  // namespace fusedloss
