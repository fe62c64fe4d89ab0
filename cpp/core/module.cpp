// The binding. _fusedloss.pyi describes it.
#include <pybind11/stl.h>

#include <cstring>
#include <memory>
#include <optional>

#include "core/call.hpp"
#include "core/execute.hpp"
#include "core/pool.hpp"

namespace fusedloss {
namespace {

using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;
using Steps = std::vector<std::array<std::int32_t, 5>>;
// Instructions, constants, result registers, instructions for the value, registers.
using Compiled = std::tuple<Steps, std::vector<double>, std::vector<std::int32_t>, int, int>;

void attach(Kernel& kernel, const Compiled& compiled) {
  const auto& [steps, constants, results, value_length, registers] = compiled;
  for (const auto& s : steps) kernel.instructions.push_back({s[0], s[1], {s[2], s[3], s[4]}});
  kernel.constants = constants, kernel.results = results;
  kernel.settings.program = {kernel.instructions.data(),
                             kernel.constants.data(),
                             kernel.results.data(),
                             value_length,
                             int(steps.size()),
                             int(constants.size()),
                             registers};
}

std::unique_ptr<Kernel> make_kernel(const std::string& name, std::string title,
                                    std::vector<std::string> output_names,
                                    const std::vector<double>& options, int axis,
                                    double ignore_index, const std::optional<Doubles>& class_weight,
                                    const std::optional<Compiled>& program, bool in_double) {
  auto kernel = std::make_unique<Kernel>();
  while (kernel->index < library().kernel_count && name != kernel->entry().name) ++kernel->index;
  if (kernel->index == library().kernel_count) throw py::value_error("there is no kernel " + name);
  kernel->title = std::move(title), kernel->output_names = std::move(output_names);
  kernel->axis = axis, kernel->settings.ignore_index = ignore_index;
  std::copy_n(options.begin(), std::min<Index>(options.size(), kMaxOptions),
              kernel->settings.options);
  kernel->in_double = in_double || std::any_of(options.begin(), options.end(), beyond_float);
  if (class_weight) {
    const double *first = class_weight->data(), *last = first + class_weight->size();
    kernel->class_weights.assign(first, last), kernel->class_weights_as_float.assign(first, last);
    kernel->settings.class_weights = kernel->class_weights.data();
    kernel->settings.class_weights_as_float = kernel->class_weights_as_float.data();
    kernel->in_double |= std::any_of(first, last, beyond_float);
  }
  if (program) attach(*kernel, *program);
  return kernel;
}

py::object value(const Kernel& kernel, py::handle outputs, py::handle target, py::handle weight,
                 py::handle reduction, py::handle normalizer, int threads) {
  Call call(kernel, Want::kValue, outputs, target, weight);
  call.reduce(reduction, normalizer);
  return call.value(call.run(threads));
}

py::tuple value_and_grad(const Kernel& kernel, py::handle outputs, py::handle target,
                         py::handle weight, py::handle reduction, py::handle normalizer,
                         py::handle wrt, py::handle out, int threads) {
  Call call(kernel, Want::kGrad, outputs, target, weight);
  call.reduce(reduction, normalizer);
  py::object grad = call.make_grads(wrt, out);
  return py::make_tuple(call.value(call.run(threads)), std::move(grad));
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
std::pair<double, double> totals(const Kernel& kernel, py::handle outputs, py::handle target,
                                 py::handle weight, int threads) {
  const Totals totals = Call(kernel, kWant, outputs, target, weight).run(threads);
  return {totals.value, totals.weight};
}

py::tuple check(const Kernel& kernel, py::handle outputs, py::handle target, py::handle weight) {
  const Call call(kernel, Want::kValue, outputs, target, weight);
  return py::make_tuple(call.sample_shape(), call.promotes_to_double() ? "float64" : "float32");
}

std::vector<std::string> operation_names() {
  std::vector<std::string> names;
  while (const char* name = library().operation_name(names.size())) names.push_back(name);
  return names;
}

}  // namespace
}  // namespace fusedloss

PYBIND11_MODULE(_fusedloss, module) {
  using namespace fusedloss;
  using namespace py::literals;
  prepare_arrays();
  module.attr("MAX_OUTPUTS") = kMaxOutputs;
  py::class_<Kernel>(module, "Kernel")
      .def(py::init(&make_kernel), "name"_a, "title"_a, "output_names"_a, "options"_a = py::tuple(),
           "axis"_a = -1, "ignore_index"_a = -100, "class_weight"_a = py::none(),
           "program"_a = py::none(), "in_double"_a = false)
      .def("check", check)
      .def("value", value)
      .def("value_and_grad", value_and_grad)
      .def("grad_and_hess", grad_and_hess)
      .def("totals", totals<Want::kValue>)
      .def("weigh", totals<Want::kWeight>);
  module.def("available_isas", available_isas);
  module.def("current_isa", current_isa);
  module.def("use_isa", use_isa);
  module.def("thread_count", thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("set_torch_launcher", set_torch_launcher);
  module.def("operation_names", operation_names);
}
