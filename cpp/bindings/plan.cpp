// Tells Python what the checker found.
#include <cstring>

#include "bindings/arguments.hpp"

namespace fusedloss {
namespace {

template <class Item>
py::tuple tuple_of(int count, const Item& item) {
  py::tuple all(count);
  for (int i = 0; i < count; ++i) all[i] = item(i);
  return all;
}

const char* name_of(Type type) {
  return type == Type::kFloat64 ? "float64" : type == Type::kFloat32 ? "float32" : "bfloat16";
}

py::tuple placement(const Array& array, py::tuple core_axes, py::object over_samples) {
  const py::tuple shape = tuple_of(array.axes(), [&](int axis) { return array.extent(axis); });
  return py::make_tuple(shape, core_axes, over_samples, name_of(grad_type(array)));
}

py::object per_sample(const Array& array, int core_axis, const Axes& samples) {
  if (!array) return py::none();
  const Axes axes(array, core_axis);
  return placement(array, tuple_of(axes.has_core, [&](int) { return core_axis; }),
                   tuple_of(samples.count, [&](int axis) { return axes.extent(axis); }));
}

}  // namespace

py::tuple describe_plan(const Arguments& arguments) {
  const Axes& samples = arguments.samples;
  const py::tuple outputs = tuple_of(arguments.outputs.size(), [&](int p) -> py::object {
    const Array& array = arguments.outputs[p];
    const Operand& operand = arguments.operand(p);
    if (!array || !operand.shared) return per_sample(array, arguments.core_axis_of(p), samples);
    return placement(array, tuple_of(std::strlen(operand.core), std::identity()), py::none());
  });
  const int target_axis = arguments.target ? arguments.target_core_axis() : -1;
  return py::make_tuple(tuple_of(samples.count, [&](int axis) { return samples.extents[axis]; }),
                        arguments.promotes_to_double() ? "float64" : "float32", arguments.is_tuple,
                        arguments.packed, outputs,
                        per_sample(arguments.target, target_axis, samples),
                        per_sample(arguments.weight, -1, samples));
}

}  // namespace fusedloss
