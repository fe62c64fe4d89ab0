// The kernels whose samples are rows. They are compiled apart from the others, and beside them.
#pragma once

#include "abi.hpp"

namespace fusedloss {

constexpr Dimension kClasses = {.letter = 'K',
                                .least = 2,
                                .requirement = "at least two classes",
                                .advice = ". For one logit a sample, use BinaryCrossEntropy"};

KernelEntry cross_entropy_of_labels_kernel();
KernelEntry focal_cross_entropy_kernel();
KernelEntry cross_entropy_of_probabilities_kernel();
KernelEntry class_statistics_kernel();
KernelEntry divergence_kernel();
KernelEntry gaussian_mixture_kernel();
KernelEntry softmax_kernel();
KernelEntry softmax_slope_kernel();
KernelEntry log_softmax_kernel();
KernelEntry logsumexp_kernel();
KernelEntry argmax_kernel();

}  // namespace fusedloss
