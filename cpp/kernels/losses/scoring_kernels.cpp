// The kernels that score and compare classifiers.
#include "kernels/loops/linear/linear.hpp"
#include "kernels/loops/rows/rows.hpp"
#include "kernels/losses/cross_entropy/statistics.hpp"
#include "kernels/losses/divergence/row_loss.hpp"
#include "kernels/losses/row_kernels.hpp"

namespace fusedloss {
namespace {

template <template <class> class Loss>
constexpr Results with_statistics(Results results) {
  results.statistics = Loss<float>::kStatistics;
  results.statistic_count = std::size(Loss<float>::kStatistics);
  return results;
}

constexpr Loop kStatistics = {Subnormals::kFlush, weigh_labels, evaluate_rows<ClassStatistics>};
constexpr Loop kManyStatistics = {Subnormals::kFlush, weigh_labels,
                                  evaluate_linear<ClassStatistics>};
constexpr Loop kDivergence = {Subnormals::kFlush, weigh_all, evaluate_rows<DivergenceRows>};
constexpr Loop kOfTwoLayers = {Subnormals::kFlush, weigh_all, evaluate_linear<DivergenceRows>};

}  // namespace

KernelEntry class_statistics_kernel() {
  return {.signature = {.name = "class_statistics",
                        .operands = {{.name = "logits", .core = "K"}, kLabelsOperand},
                        .dimensions = {kClasses},
                        .options = {.numbers = CrossEntropyOptions::kNames, .axis = "axis"},
                        .results = with_statistics<ClassStatistics>({.curvature = nullptr})},
          .run = run_loop<kStatistics>,
          .after_layer = run_classes_after_layer<kStatistics, kManyStatistics>};
}

KernelEntry divergence_kernel() {
  return {.signature = {.name = "divergence",
                        .operands = {{.name = "logits", .core = "K"},
                                     {.name = "logits", .role = Role::kTarget, .core = "K"}},
                        .dimensions = {kClasses},
                        .options = {.numbers = DivergenceOptions::kNames, .axis = "axis"},
                        .results = with_statistics<DivergenceRows>({})},
          .run = run_loop<kDivergence>,
          .after_layer = run_loop<kOfTwoLayers>};
}

}  // namespace fusedloss
