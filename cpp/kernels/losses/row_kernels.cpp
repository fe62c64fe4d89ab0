#include "kernels/losses/row_kernels.hpp"

#include "kernels/loops/linear/linear.hpp"
#include "kernels/loops/rows/rows.hpp"
#include "kernels/losses/argmax.hpp"
#include "kernels/losses/cross_entropy/labels.hpp"
#include "kernels/losses/cross_entropy/probabilities.hpp"
#include "kernels/losses/cross_entropy/row_loss.hpp"
#include "kernels/losses/gaussian_mixture.hpp"
#include "kernels/losses/softmax.hpp"
#include "kernels/losses/softmax_slope.hpp"

namespace fusedloss {
namespace {

template <class T>
using OfLabels = CrossEntropyRows<T, Labels>;
template <class T>
using OfProbabilities = CrossEntropyRows<T, Probabilities>;

template <Totals (*kWeigh)(const Pass&), Totals (*kEvaluate)(const Pass&)>
KernelEntry kernel(const Signature& signature) {
  static constexpr Loop kLoop = {Subnormals::kFlush, kWeigh, kEvaluate};
  return {signature, run_loop<kLoop>};
}

constexpr Loop kOfLabels = {Subnormals::kFlush, weigh_labels, evaluate_rows<OfLabels>};
constexpr Loop kOfManyLabels = {Subnormals::kFlush, weigh_labels, evaluate_linear<OfLabels>};

Signature cross_entropy_signature(const Operand& target) {
  return {.name = "cross_entropy",
          .operands = {{.name = "logits", .core = "K"}, target},
          .dimensions = {kClasses},
          .options = {
              .numbers = CrossEntropyOptions::kNames, .per_class = "class_weight", .axis = "axis"}};
}

// A function with no target, from a row to a number or to a row.
Signature row_function(const char* name, bool gives_rows) {
  return {.name = name,
          .operands = {{.name = "a", .core = "K"}},
          .dimensions = {{.letter = 'K'}},
          .options = {.axis = "axis"},
          .results = {.value = gives_rows ? nullptr : name,
                      .grad = gives_rows ? name : nullptr,
                      .curvature = nullptr}};
}

}  // namespace

KernelEntry cross_entropy_of_labels_kernel() {
  return {.signature = cross_entropy_signature(kLabelsOperand),
          .run = run_loop<kOfLabels>,
          .after_layer = run_classes_after_layer<kOfLabels, kOfManyLabels>};
}

// The same kernel, under a name that has no form for probabilities.
KernelEntry focal_cross_entropy_kernel() {
  KernelEntry entry = cross_entropy_of_labels_kernel();
  entry.signature.name = "focal_cross_entropy";
  entry.signature.operands[1].name = "class indices, since focal_gamma takes no probabilities";
  return entry;
}

KernelEntry cross_entropy_of_probabilities_kernel() {
  return kernel<weigh_probabilities, evaluate_rows<OfProbabilities>>(
      cross_entropy_signature(kProbabilitiesOperand));
}

KernelEntry gaussian_mixture_kernel() {
  return kernel<weigh_all, evaluate_rows<GaussianMixture>>(
      {.name = "gaussian_mixture",
       .operands = {{.name = "logits", .core = "M"},
                    {.name = "means", .core = "M"},
                    {.name = "log_stds", .core = "M"},
                    {.name = "target", .role = Role::kTarget}},
       .dimensions = {{.letter = 'M', .least = 1, .requirement = "a component"}}});
}

KernelEntry softmax_kernel() {
  return kernel<weigh_all, evaluate_rows<Softmax>>(row_function("softmax", true));
}

KernelEntry softmax_slope_kernel() {
  Signature signature = row_function("softmax_slope", true);
  signature.operands[1] = {.name = "vector", .core = "K"};
  signature.options.numbers = SoftmaxSlopeOptions::kNames;
  return kernel<weigh_all, evaluate_rows<SoftmaxSlope>>(signature);
}

KernelEntry log_softmax_kernel() {
  return kernel<weigh_all, evaluate_rows<LogSoftmax>>(row_function("log_softmax", true));
}

KernelEntry logsumexp_kernel() {
  return kernel<weigh_all, evaluate_rows<LogSoftmax>>(row_function("logsumexp", false));
}

KernelEntry argmax_kernel() {
  return kernel<weigh_all, evaluate_rows<Argmax>>(row_function("argmax", false));
}

}  // namespace fusedloss
