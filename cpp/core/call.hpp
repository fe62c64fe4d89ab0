// One call of a loss: checks its arguments, makes its results and describes both to the kernel.
#pragma once

#include "core/kernel.hpp"
#include "core/samples.hpp"

namespace fusedloss {

class Call {
 public:
  Call(const Kernel& kernel, Want want, py::handle outputs, py::handle target,
       py::handle sample_weight);

  void reduce(py::handle reduction, py::handle normalizer);
  // Returns the gradient, or the curvature, in the structure of the outputs. run() fills it.
  py::object make_grads(py::handle wrt, py::handle out);
  py::object make_curvatures(py::handle out);
  Totals run(int threads);
  py::object value(const Totals& totals) const;
  py::tuple sample_shape() const { return samples_.shape(); }
  // NumPy's promotion of the outputs and a regression target, from float32 up.
  bool promotes_to_double() const;

 private:
  // shapes.cpp
  void take_outputs(py::handle outputs);
  void fit_elementwise();
  void fit_rows(int axis);
  void fit_classes();
  void fit_layer();
  void fit_mixture();
  void fit_weight();
  void require_target_per_row() const;
  Name output_name(int member) const { return {"outputs", tuple_ ? member : -1}; }

  // call.cpp
  py::object make_results(Array* results, unsigned wanted, py::handle out, const char* base);
  void check_overlap(const Array& result, int member, Name name, bool may_replace) const;
  void describe(View& view, const Array& array, int column_axis = -1);
  void describe_members(View* views, const Array* arrays);
  [[noreturn]] void raise(const Fault& fault) const;

  const Kernel& kernel_;
  const KernelEntry& entry_;
  enum class Reduction { kMean, kSum, kNone } reduction_ = Reduction::kSum;
  bool tuple_ = false;
  int members_ = 1;       // arrays in `outputs`
  int column_axis_ = -1;  // of a packed array, or of the rows
  Array outputs_[kMaxOutputs], grads_[kMaxOutputs], curvatures_[kMaxOutputs];
  Array target_, weight_, values_;
  Axes samples_;
  Layout layout_{samples_};
  Job job_;
};

}  // namespace fusedloss
