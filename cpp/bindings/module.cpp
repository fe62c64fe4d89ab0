// The binding. _fusedloss.pyi describes it.
#include <pybind11/stl.h>

#include <span>

#include "bindings/call.hpp"
#include "bindings/fast_method.hpp"
#include "bindings/gram.hpp"
#include "bindings/tensor.hpp"
#include "runtime/executor.hpp"
#include "runtime/pool.hpp"

namespace fusedloss {
namespace {

int count_of(py::handle threads) {
  const auto count = PyLong_AsLong(threads.ptr());
  if (count == -1 && PyErr_Occurred()) throw py::error_already_set();
  return count;
}

py::object value(const Kernel& kernel, py::handle outputs, py::handle target, py::handle weight,
                 py::handle reduction, py::handle normalizer, py::handle threads) {
  Call call(kernel, Want::kValue, outputs, target, weight, Autograd::kRefuse);
  call.reduce(reduction, normalizer);
  return call.value(call.run(count_of(threads)));
}

py::tuple value_and_grad(const Kernel& kernel, py::handle outputs, py::handle target,
                         py::handle weight, py::handle reduction, py::handle normalizer,
                         py::handle wrt, py::handle out, py::handle upstream, py::handle threads) {
  Call call(kernel, Want::kGrad, outputs, target, weight);
  call.reduce(reduction, normalizer);
  call.set_upstream(upstream);
  py::object grad = call.make_grads(wrt, out);
  return py::make_tuple(call.value(call.run(count_of(threads))), std::move(grad));
}

py::tuple grad_and_hess(const Kernel& kernel, py::handle outputs, py::handle target,
                        py::handle weight, py::handle out) {
  if (!out.is_none() && (!py::isinstance<py::tuple>(out) || py::len(out) != 2)) {
    throw py::type_error(
        "out must be a tuple (grad, hess), each with the structure of the outputs");
  }
  const auto part = [&](int i) {
    return out.is_none() ? out : py::handle(PyTuple_GET_ITEM(out.ptr(), i));
  };
  Call call(kernel, Want::kCurvature, outputs, target, weight);
  py::object grad = call.make_grads(py::none(), part(0));
  py::object curvature = call.make_curvatures(part(1));
  call.run(0);
  return py::make_tuple(std::move(grad), std::move(curvature));
}

template <Want kWant>
py::tuple totals(const Kernel& kernel, py::handle outputs, py::handle target, py::handle weight,
                 py::handle threads) {
  Call call(kernel, kWant, outputs, target, weight);
  call.divide_by_weight();
  const auto [value, sum, total_weight, fault] = call.run(count_of(threads));
  return py::make_tuple(sum.mantissa, sum.exponent, total_weight.mantissa, total_weight.exponent);
}

py::object sample_weights(const Kernel& kernel, py::handle outputs, py::handle target,
                          py::handle weight, py::handle threads) {
  Call call(kernel, Want::kWeight, outputs, target, weight);
  call.keep_values();
  return call.value(call.run(count_of(threads)));
}

py::list statistics(const Kernel& kernel, py::handle outputs, py::handle target,
                    const std::vector<int>& wanted, int threads) {
  Call call(kernel, Want::kValue, outputs, target, py::none());
  py::list arrays = call.make_statistics(wanted);
  call.run(threads);
  return arrays;
}

py::object statistics_grad(const Kernel& kernel, py::handle outputs, py::handle target,
                           const py::tuple& upstreams, py::handle wrt, py::handle out,
                           int threads) {
  Call call(kernel, Want::kGrad, outputs, target, py::none());
  call.set_statistics_upstream(upstreams);
  py::object grad = call.make_grads(wrt, out);
  call.run(threads);
  return grad;
}

py::list list_statistics(const Kernel& kernel) {
  const Results& results = kernel.signature().results;
  py::list all;
  for (const Statistic& each : std::span(results.statistics, results.statistic_count)) {
    all.append(py::make_tuple(each.name, each.has_grad, each.is_whole));
  }
  return all;
}

py::tuple plan(const Kernel& kernel, py::handle outputs, py::handle target, py::handle weight) {
  return describe_plan(
      Arguments(kernel, outputs, target.is_none() ? py::handle() : target, weight));
}

bool class_target(const Kernel& kernel) {
  const Operand* target = kernel.usual_form().target;
  return target && target->content != Content::kReal;
}

py::tuple support(const Kernel& kernel) {
  const Operand* target = kernel.usual_form().target;
  const Support found = target ? target->support : Support();
  return py::make_tuple(found.low, found.high, found.low_open, found.high_open);
}

}  // namespace
}  // namespace fusedloss

PYBIND11_MODULE(_fusedloss, module) {
  using namespace fusedloss;
  using namespace py::literals;
  prepare_arrays();
  prepare_calls();
  prepare_arguments();
  module.attr("MAX_OUTPUTS") = kMaxOutputs / 2;
  module.attr("MAX_TARGETS") = kMaxTargets;
  py::class_<Kernel> kernel(module, "Kernel");
  kernel
      .def(py::init<const std::string&, std::string, std::vector<std::string>, py::dict, bool, int,
                    bool, std::optional<std::string>>(),
           "name"_a, "title"_a, "output_names"_a, "options"_a, "in_double"_a = false,
           "layer_outputs"_a = 0, "along_vector"_a = false, "precision"_a = py::none())
      .def_readonly("takes_one_array", &Kernel::takes_one_array)
      .def_readonly("target_count", &Kernel::target_count)
      .def_property_readonly("class_target", class_target)
      .def_property_readonly("support", support)
      .def_property_readonly("listed_statistics", list_statistics)
      .def("statistics", statistics)
      .def("statistics_grad", statistics_grad)
      .def("rescale", &Kernel::rescale)
      .def("plan", plan);
  add_fast_method<value, 6>(kernel, "value");
  add_fast_method<value_and_grad, 9>(kernel, "value_and_grad");
  add_fast_method<grad_and_hess, 4>(kernel, "grad_and_hess");
  add_fast_method<totals<Want::kValue>, 4>(kernel, "totals");
  add_fast_method<totals<Want::kWeight>, 4>(kernel, "weigh");
  add_fast_method<sample_weights, 4>(kernel, "sample_weights");
  module.def("add_sparse_gram", add_sparse_gram);
  module.def("view_tensor", view_tensor);
  module.def("copy_tensor", copy_tensor);
  module.def("scalar_tensor", scalar_tensor);
  module.def("advise_huge_pages", advise_huge_pages);
  module.def("available_isas", available_isas);
  module.def("current_isa", current_isa);
  module.def("use_isa", use_isa);
  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("set_torch_launcher", set_torch_launcher);
  module.def("operations", operations);
}
