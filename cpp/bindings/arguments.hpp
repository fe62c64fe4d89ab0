// The one checker: takes the arguments of a call, and fits them to the kernel's signature.
// It reads no element, so it also answers `plan`.
#pragma once

#include "bindings/axes.hpp"
#include "bindings/kernel.hpp"

namespace fusedloss {

// Looks up what the checker needs from Python.
void prepare_arguments();

class Arguments {
 public:
  // With a null `target`, the outputs alone give the samples.
  Arguments(const Kernel& kernel, py::handle outputs, py::handle target, py::handle sample_weight,
            Autograd autograd = Autograd::kIgnore);

  // The operand that a member of the outputs is. A packed array is all of them.
  const Operand& operand(int member) const { return *form->outputs[member]; }
  // Whether the member is the weight or the bias of the layer that gives the target.
  bool is_of_target(int member) const {
    return kernel.has_target_layer() && member >= kTargetWeight;
  }
  Name output_name(int member) const {
    if (is_of_target(member)) return {"target", member - kTargetWeight + kWeight};
    return {"outputs", is_tuple ? member : -1};
  }
  Name target_name() const { return {"target", kernel.has_target_layer() ? kHidden : -1}; }
  int target_core_axis() const { return *form->target->core ? core_axis : columns_axis; }
  // The target's axis of classes, whose elements a fault's position counts too, or -1.
  int counted_axis() const {
    return target && *form->target->core && !kernel.has_target_layer() ? core_axis : -1;
  }
  int core_axis_of(int member) const { return packed || *operand(member).core ? core_axis : -1; }
  Index dimension(char letter) const;
  // NumPy's promotion of the outputs and a floating-point regression target, from float32 up.
  bool promotes_to_double() const;
  // An array with a number for each sample, or for each of some of their axes.
  Array take_per_sample(py::handle object, Name name) const;

  const Kernel& kernel;
  const Autograd autograd;
  const Form* form;
  bool is_tuple = false;
  bool packed = false;    // the outputs lie along the core axis of one array
  int core_axis = -1;     // of the outputs that are not shared, if they have one
  int columns_axis = -1;  // of a target with several numbers for each sample
  Members outputs;
  Array target, weight;
  Axes samples;
  // Of a layer's input that is sparse. Its member of `outputs` then has only its shape and dtype.
  CompressedRows sparse = {}, sparse_target = {};

 private:
  // A dimension's length, and the output that first gave it.
  struct Length {
    Index value = -1;
    int member = 0;
  };

  void take_outputs(py::handle given);
  void take_target(py::handle given);
  Array take_input(py::handle given, Name name, CompressedRows& rows, Reference& parts) const;
  void find_core_axis();
  void find_samples();
  void check_number_output(int member) const;
  bool shared_fits(int member);
  bool rows_fit(const Array& array, char letter, int member);
  void check_core_output(int member);
  bool bind(char letter, Index length, int member);
  void check_dimensions() const;
  void check_layer() const;
  void check_target_layer();
  void choose_form();
  bool target_fits(const Operand& wanted) const;
  std::string tuple_text() const;
  std::string has_shape(int member) const;

  Reference sparse_parts_, sparse_target_parts_;  // keep those arrays alive
  Length lengths_[std::size(Signature{}.dimensions)];
};

// What `Plan` in _core/plan.py is made from.
py::tuple describe_plan(const Arguments& arguments);

}  // namespace fusedloss
