// A kernel with its options: what a Python loss object holds.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "core/isa.hpp"

namespace fusedloss {

// Whether float arithmetic with this number could overflow or vanish.
inline bool beyond_float(double x) {
  return std::isfinite(x) && x != 0 && (std::abs(x) < 1e-18 || std::abs(x) > 1e18);
}

struct Kernel {
  int index;  // in the library
  std::string title;
  std::vector<std::string> output_names;
  int axis;
  bool in_double;  // whatever the arrays' types
  Settings settings;
  // What `settings` points to.
  std::vector<double> class_weights, constants;
  std::vector<float> class_weights_as_float;
  std::vector<Instruction> instructions;
  std::vector<std::int32_t> results;

  const KernelEntry& entry() const { return library().kernels[index]; }
};

}  // namespace fusedloss
