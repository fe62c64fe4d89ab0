#include "core/call.hpp"

#include "core/execute.hpp"

namespace fusedloss {
namespace {

void set_type(View& view, const Array& array) {
  view.data = array.data(), view.type = array.type;
  view.swapped = array.swapped, view.item_size = array.item_size;
}

// "name[i, j] is value", for the element of `array` that lies over this position.
std::string element_text(const std::string& name, const Array& array, const Index* position,
                         double value) {
  py::tuple index(array.axes());
  std::string text;
  for (int axis = 0; axis < array.axes(); ++axis) {
    const Index i = array.extent(axis) != 1 ? position[axis] : 0;
    index[axis] = i, text += (axis ? ", " : "[") + std::to_string(i);
  }
  py::object number = py::float_(value);
  if (array.type == Type::kFloat32) number = py::module_::import("numpy").attr("float32")(value);
  if (!array.floating()) number = array.object[index];
  return name + text + (text.empty() ? " is " : "] is ") + std::string(py::str(number));
}

}  // namespace

Call::Call(const Kernel& kernel, Want want, py::handle outputs, py::handle target,
           py::handle sample_weight)
    : kernel_(kernel), entry_(kernel.entry()) {
  job_.settings = &kernel.settings, job_.want = want, job_.divisor = 1;
  job_.probabilities = false, job_.columns = job_.classes = 0;
  take_outputs(outputs);
  const bool has_target =
      entry_.family != Family::kRowToRow && entry_.family != Family::kRowToValue;
  if (has_target) target_ = as_array(target, {"target"});
  entry_.family == Family::kElementwise ? fit_elementwise() : fit_rows(kernel.axis);
  if (entry_.family == Family::kLinear) fit_layer();
  if (entry_.family == Family::kLinear || entry_.family == Family::kCrossEntropy) fit_classes();
  if (entry_.family == Family::kMixture) fit_mixture();
  if (!sample_weight.is_none()) weight_ = as_array(sample_weight, {"sample_weight"}), fit_weight();
}

void Call::reduce(py::handle reduction, py::handle normalizer) {
  const auto is = [&](const char* word) {
    return PyUnicode_Check(reduction.ptr()) &&
           PyUnicode_CompareWithASCIIString(reduction.ptr(), word) == 0;
  };
  if (is("mean")) {
    reduction_ = Reduction::kMean, job_.divisor = 0;
  } else if (is("none")) {
    reduction_ = Reduction::kNone;
  } else if (!is("sum")) {
    throw py::value_error("reduction must be 'mean', 'sum' or 'none', not " +
                          std::string(py::repr(reduction)));
  }
  if (normalizer.is_none()) return;
  if (reduction_ != Reduction::kMean)
    throw py::value_error("normalizer applies only to reduction='mean'");
  job_.divisor = PyFloat_AsDouble(normalizer.ptr());
  if (PyErr_Occurred()) {
    PyErr_Clear();
    throw py::type_error("normalizer must be a number, not " + std::string(py::repr(normalizer)));
  }
  if (!(job_.divisor > 0) || std::isinf(job_.divisor)) {
    throw py::value_error("normalizer must be positive and finite, not " +
                          std::string(py::str(normalizer)));
  }
}

py::object Call::make_grads(py::handle wrt, py::handle out) {
  unsigned wanted = wrt.is_none() ? ~0u : 0;
  if (!wrt.is_none()) {
    const std::string rule = "wrt must be a tuple of positions in the tuple of outputs, but it is ";
    if (!py::isinstance<py::iterable>(wrt)) throw py::type_error(rule + std::string(py::repr(wrt)));
    for (const py::handle item : wrt) {
      const Index p = PyIndex_Check(item.ptr()) ? PyNumber_AsSsize_t(item.ptr(), nullptr) : -1;
      if (p < 0 || p >= members_) throw py::value_error(rule + std::string(py::repr(wrt)));
      if (job_.packed) throw py::value_error("wrt needs the outputs as a tuple, not as one array");
      wanted |= 1u << p;
    }
    if (wanted == 0 && job_.want == Want::kGrad) job_.want = Want::kValue;
  }
  return make_results(grads_, wanted, out, job_.want == Want::kCurvature ? "out[0]" : "out");
}

py::object Call::make_curvatures(py::handle out) {
  return make_results(curvatures_, ~0u, out, "out[1]");
}

py::object Call::make_results(Array* results, unsigned wanted, py::handle out, const char* base) {
  if (tuple_ && !out.is_none() &&
      (!PyTuple_Check(out.ptr()) || PyTuple_GET_SIZE(out.ptr()) != members_)) {
    throw py::type_error(base + (" must be a tuple of " + std::to_string(members_)) +
                         " arrays, like the outputs");
  }
  const auto make = [&](int p, py::handle given) -> py::object {
    if (!(wanted >> p & 1) || !outputs_[p]) return py::none();
    if (given.is_none()) return (results[p] = allocate_grad(outputs_[p])).object;
    const Name name{base, tuple_ ? p : -1};
    Array result = as_result(given, name, outputs_[p]);
    check_overlap(result, p, name, results == grads_);
    return (results[p] = std::move(result)).object;
  };
  if (!tuple_) return make(0, out);
  py::tuple all(members_);
  for (int p = 0; p < members_; ++p)
    all[p] = make(p, out.is_none() ? out : py::handle(PyTuple_GET_ITEM(out.ptr(), p)));
  return all;
}

void Call::check_overlap(const Array& result, int member, Name name, bool may_replace) const {
  const auto forbid = [&](const Array& other, Name other_name) {
    if (!overlap(result, other)) return;
    throw py::value_error(name.str() + " overlaps " + other_name.str() +
                          ". A gradient may share memory only with exactly its own output");
  };
  forbid(target_, {"target"}), forbid(weight_, {"sample_weight"});
  for (int p = 0; p < members_; ++p) {
    if (!may_replace || p != member || !same_elements(result, outputs_[p]))
      forbid(outputs_[p], output_name(p));
    forbid(grads_[p], {"another array in out"}), forbid(curvatures_[p], {"another array in out"});
  }
}

bool Call::promotes_to_double() const {
  bool any_strong = false, wide = false;
  for (int p = 0; p < members_; ++p) {
    if (!outputs_[p] || outputs_[p].weak) continue;
    any_strong = true, wide |= outputs_[p].type >= Type::kFloat64;
  }
  if (!entry_.class_target && !target_.weak) {
    wide |= target_.type == Type::kFloat64 || (!target_.floating() && target_.item_size > 2);
    any_strong |= target_.floating();
  }
  return wide || !any_strong;
}

void Call::describe(View& view, const Array& array, int column_axis) {
  view.data = nullptr;
  if (!array) return;
  set_type(view, array);
  layout_.add(view, Axes(array, column_axis));
}

void Call::describe_members(View* views, const Array* arrays) {
  for (int p = 0; p < job_.output_count; ++p) {
    const Array& array = arrays[job_.packed ? 0 : p];
    View& view = views[p];
    if (entry_.family == Family::kLinear && p > 0 && array) {  // these have classes, not samples
      set_type(view, array);
      view.strides[0] = array.stride(0),
      view.column_stride = p == 1 ? array.stride(1) : array.item_size;
      continue;
    }
    describe(view, array, column_axis_);
    if (!array) continue;
    if (job_.packed) view.data += p * view.column_stride;
    for (int axis = 0; arrays != outputs_ && axis < samples_.count; ++axis) {
      view.summed |= view.strides[axis] == 0 && samples_.extents[axis] > 1;
    }
  }
}

Totals Call::run(int threads) {
  const bool wide = promotes_to_double();
  job_.in_double = wide || kernel_.in_double || beyond_float(job_.divisor);
  for (const Array* array : {&outputs_[0], &outputs_[1], &outputs_[2], &target_}) {
    if (!*array || !array->weak || array->type != Type::kFloat64) continue;
    job_.in_double |= beyond_float(*reinterpret_cast<const double*>(array->data()));
  }
  const Axes first(outputs_[0], column_axis_);
  const Axes& leader = first.scalar() ? samples_ : first;
  if (reduction_ == Reduction::kNone) {
    Py_intptr_t strides[kMaxAxes];
    for (int axis = 0; axis < samples_.count; ++axis) strides[axis] = leader.stride(axis);
    values_ =
        allocate(wide ? Type::kFloat64 : Type::kFloat32, samples_.count, samples_.extents, strides);
  }
  describe(job_.target, target_, job_.probabilities ? column_axis_ : -1);
  describe(job_.weight, weight_), describe(job_.values, values_);
  describe_members(job_.outputs, outputs_);
  describe_members(job_.grads, grads_), describe_members(job_.curvatures, curvatures_);
  job_.rank.data = nullptr, job_.rank.item_size = 1;
  layout_.number(job_.rank, column_axis_, job_.probabilities ? job_.columns : 1);
  layout_.arrange(leader, job_);

  Totals totals = {0, 0, {Argument::kNone, 0, 0}};
  if (job_.samples > 0) totals = execute(entry_, job_, threads);
  if (totals.fault.argument != Argument::kNone) raise(totals.fault);
  if (job_.samples > 0 && (job_.divisor != 0 || totals.weight > 0)) return totals;
  // With nothing to add up or to divide by, the gradient is 0 whatever the outputs hold.
  for (int p = 0; p < members_; ++p) {
    for (const Array* result : {&grads_[p], &curvatures_[p]}) {
      if (*result) result->object.attr("fill")(0);
    }
  }
  return totals;
}

py::object Call::value(const Totals& totals) const {
  return reduction_ == Reduction::kNone ? values_.object : py::float_(totals.value);
}

void Call::raise(const Fault& fault) const {
  // The rank counts samples, and for probabilities the columns too.
  const Axes counted = job_.probabilities ? Axes(outputs_[0]) : samples_;
  Index position[kMaxAxes + 1] = {}, rank = fault.rank;
  for (int axis = counted.count; axis-- > 0; rank /= counted.extents[axis])
    position[axis] = rank % counted.extents[axis];
  const auto fail = [&](const std::string& rule, const std::string& name, const Array& array) {
    return py::value_error(rule + ", but " + element_text(name, array, position, fault.value));
  };
  if (fault.argument == Argument::kWeight) {
    if (job_.probabilities)
      std::copy(position + column_axis_ + 1, std::end(position), position + column_axis_);
    throw fail("sample_weight must be finite and not negative", "sample_weight", weight_);
  }
  if (fault.argument == Argument::kLastOutput) {
    if (job_.packed) position[column_axis_] = job_.output_count - 1;
    throw fail("the " + kernel_.output_names.back() + " must give a positive variance",
               output_name(members_ - 1).str(), outputs_[members_ - 1]);
  }
  const bool labels = !job_.probabilities &&
                      (entry_.family == Family::kCrossEntropy || entry_.family == Family::kLinear);
  const std::string support =
      !labels ? entry_.support
              : "a class index from 0 to " + std::to_string(job_.classes - 1) + " or ignore_index";
  throw fail("target must be " + support, "target", target_);
}

}  // namespace fusedloss
