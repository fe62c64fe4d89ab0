// A kernel with its options, checked against its signature: what a Python loss object holds.
#pragma once

#include <array>
#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "bindings/python.hpp"
#include "runtime/isa.hpp"

namespace fusedloss {

// Whether float arithmetic with this number could overflow or vanish.
inline bool too_extreme_for_float(double x) {
  return std::isfinite(x) && x != 0 && (std::abs(x) < 1e-18 || std::abs(x) > 1e18);
}

// Which of a KernelEntry's functions a loss runs.
struct Variant {
  bool after_layer, along_vector;
};

// One signature of a kernel, with its operands sorted by role.
struct Form {
  int index;  // in the library
  Variant variant;
  std::unique_ptr<const Signature> signature;
  std::vector<const Operand*> outputs = {};  // one for each output of the loss
  const Operand* target = nullptr;

  // For the instruction set that is in use now. Null if the kernel has no such variant.
  Run run() const {
    const KernelEntry& entry = library().kernels[index];
    if (!variant.along_vector) return variant.after_layer ? entry.after_layer : entry.run;
    return variant.after_layer ? entry.along_vector_after_layer : entry.along_vector;
  }
};

class Kernel {
 public:
  Kernel(const std::string& name, std::string title, std::vector<std::string> output_names,
         const py::dict& options, bool in_double, int layer_outputs, bool along_vector,
         const std::optional<std::string>& precision);
  Kernel(const Kernel&) = delete;

  // The forms differ in their target alone. The last is the usual one.
  const Form& usual_form() const { return forms.back(); }
  const Signature& signature() const { return *usual_form().signature; }

  // From now on the outputs are a booster's raw predictions. A row has the fields of a Rescaling.
  void rescale(const std::vector<std::array<double, sizeof(Rescaling) / sizeof(double)>>& rows);

  bool has_target_layer() const { return layer_outputs && *usual_form().target->core; }

  std::vector<Form> forms;
  std::string title;
  std::vector<std::string> output_names;
  int required_outputs = 0;
  bool takes_one_array =
      true;  // it has one output, or its outputs are numbers and so can be packed
  bool shares_outputs = false;
  bool in_double;     // whatever the arrays' types
  int layer_outputs;  // those of the loss that a linear layer feeds; 0 if there is no layer
  int axis = -1;
  int target_count = 1;   // of the numbers in a sample's target, unless it is a row of classes
  Index class_count = 0;  // that its weights are for; 0 if it has none
  Settings settings = {};

 private:
  void find_forms(const std::string& name, Variant variant);
  void take_options(const py::dict& options);
  void take_class_weights(py::handle weights);
  void take_program(py::handle program);

  // What `settings` points to.
  std::vector<double> numbers_, class_weights_, constants_;
  std::vector<float> class_weights_as_float_;
  std::vector<Instruction> instructions_;
  std::vector<std::int32_t> results_;
  std::vector<Rescaling> rescalings_;
};

// "(a, b)"
std::string listed(const std::vector<std::string>& names);

// The name and the arity of each operation of a formula, in the order of their codes.
std::vector<std::pair<std::string, int>> operations();

}  // namespace fusedloss
