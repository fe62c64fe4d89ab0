// One call of a kernel: makes its results, and describes them and its arguments as a Job.
#pragma once

#include "bindings/arguments.hpp"
#include "bindings/layout.hpp"

namespace fusedloss {

// Looks up what a call needs from Python.
void prepare_calls();

class Call {
 public:
  Call(const Kernel& kernel, Want want, py::handle outputs, py::handle target,
       py::handle sample_weight, Autograd autograd = Autograd::kIgnore);

  // Without these, the call is a plain sum.
  void reduce(py::handle reduction, py::handle normalizer);
  void divide_by_weight() { job_.divides_by_weight = true; }
  void keep_values() { keeps_values_ = true; }
  void set_upstream(py::handle upstream);

  // Returns the gradient, or the curvature, in the structure of the outputs. run() fills it.
  py::object make_grads(py::handle wrt, py::handle out);
  py::object make_curvatures(py::handle out);

  // Returns an array for each statistic that is wanted, by its number. run() fills them.
  py::list make_statistics(const std::vector<int>& wanted);
  // An upstream gradient or None for each of the first statistics.
  void set_statistics_upstream(const py::tuple& upstreams);

  Outcome run(int threads);
  py::object value(const Outcome& outcome) const;

 private:
  unsigned wanted_members(py::handle wrt) const;
  py::object make_results(Members& results, unsigned wanted, py::handle out, const char* base);
  void check_overlap(const Array& result, int member, Name name, bool may_replace);
  bool has_number_beyond_float() const;
  void describe(View& view, const Array& array, int core_axis = -1);
  void describe_members(View* views, const Members& arrays);
  const Axes& leader(const Axes& first) const;
  Array allocate_per_sample(bool wide) const;
  void describe_job();

  const Arguments arguments_;
  bool keeps_values_ = false;
  Members grads_, curvatures_, statistics_;
  Array values_, upstream_;
  Layout layout_{arguments_.samples};
  Job job_;
};

}  // namespace fusedloss
