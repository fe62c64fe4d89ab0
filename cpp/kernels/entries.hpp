// The kernels that have a translation unit of their own.
#pragma once

#include "abi.hpp"

namespace fusedloss {

Totals run_cross_entropy(const Job& job, Runtime& runtime);
Totals run_softmax(const Job& job, Runtime& runtime);
Totals run_argmax(const Job& job, Runtime& runtime);
Totals run_gaussian_mixture(const Job& job, Runtime& runtime);
Totals run_linear_cross_entropy(const Job& job, Runtime& runtime);
Totals run_formula(const Job& job, Runtime& runtime);
const char* operation_name(int operation);

}  // namespace fusedloss
