// Which structures and shapes each family of losses takes.
#include "core/call.hpp"

namespace fusedloss {
namespace {

std::string describe_shape(Name name, const Array& array) {
  return name.str() + " has shape " + array.shape_text();
}

std::string shape_text(const Axes& axes) { return py::str(axes.shape()); }

std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "(" : ", ") + name;
  return text + ")";
}

}  // namespace

void Call::take_outputs(py::handle outputs) {
  const int most = kernel_.output_names.size();
  const int least = entry_.family == Family::kLinear ? 2 : most;
  const bool tuples_only = entry_.family == Family::kLinear || entry_.family == Family::kMixture;
  PyObject* const object = outputs.ptr();
  // For a loss with one output, a tuple of numbers is that output's data.
  tuple_ = PyTuple_Check(object) &&
           (most > 1 || (PyTuple_GET_SIZE(object) == 1 && is_ndarray(PyTuple_GET_ITEM(object, 0))));
  const auto expected = [&] {
    return kernel_.title + " takes its outputs as a tuple " + listed(kernel_.output_names);
  };
  if (!tuple_) {
    if (tuples_only) throw py::type_error(expected() + ", not " + Py_TYPE(object)->tp_name);
    if (most > 1 && PyList_Check(object)) {
      throw py::type_error(
          expected() +
          " or as one array. A list could be either: pass tuple(outputs) or np.asarray(outputs)");
    }
    outputs_[0] = as_array(outputs, {"outputs"});
    job_.packed = most > 1, job_.output_count = most;
    return;
  }
  members_ = PyTuple_GET_SIZE(object);
  if (members_ < least || members_ > most) {
    throw py::value_error(expected() + ", but got one of length " + std::to_string(members_));
  }
  job_.packed = false, job_.output_count = members_;
  for (int p = 0; p < members_; ++p) {
    const py::handle member = PyTuple_GET_ITEM(object, p);
    if (p == least && member.is_none()) {  // no bias
      job_.output_count = least;
    } else {
      outputs_[p] = as_array(member, output_name(p));
    }
  }
}

void Call::fit_elementwise() {
  new (&samples_) Axes(target_);
  if (job_.packed) {
    column_axis_ = Axes(outputs_[0]).significant() - 1;
    if (column_axis_ < 0 || outputs_[0].extent(column_axis_) != job_.output_count) {
      throw py::value_error(
          describe_shape({"outputs"}, outputs_[0]) + " and " + describe_shape({"target"}, target_) +
          ", but " + kernel_.title + " takes a tuple " + listed(kernel_.output_names) +
          " or one array whose last axis has length " + std::to_string(job_.output_count));
    }
  }
  for (int p = 0; p < members_; ++p) {
    const Axes axes(outputs_[p], column_axis_);
    if (axes.matches(samples_) || axes.scalar() || (p > 0 && axes.broadcasts_to(samples_)))
      continue;
    const char* rule = job_.packed ? "Without its last axis it must have the target's shape"
                       : p == 0    ? "It must have the target's shape or be a scalar"
                                   : "It must be a scalar, or have the target's axes, each of the "
                                     "same length or of length 1";
    throw py::value_error(describe_shape(output_name(p), outputs_[p]) + ", but " +
                          describe_shape({"target"}, target_) + ". " + rule);
  }
}

void Call::fit_rows(int axis) {
  const Array& rows = outputs_[0];
  if (axis < -rows.axes() || axis >= rows.axes()) {
    throw py::value_error("axis " + std::to_string(axis) +
                          " is out of range: " + describe_shape(output_name(0), rows));
  }
  column_axis_ = axis < 0 ? axis + rows.axes() : axis;
  new (&samples_) Axes(rows, column_axis_);
  job_.columns = job_.classes = rows.extent(column_axis_);
}

void Call::require_target_per_row() const {
  if (Axes(target_).matches(samples_)) return;
  std::string message = describe_shape({"target"}, target_) + ", but " +
                        describe_shape(output_name(0), outputs_[0]) +
                        ". The target must have shape " + shape_text(samples_);
  if (entry_.family == Family::kCrossEntropy) {
    message +=
        " for class indices, or the logits' shape and a floating-point dtype for probabilities";
  }
  throw py::value_error(message);
}

void Call::fit_classes() {
  if (job_.classes < 2) {
    const int member = entry_.family == Family::kLinear;
    throw py::value_error(kernel_.title + " needs at least two classes, but " +
                          describe_shape(output_name(member), outputs_[member]) +
                          ". For one logit a sample, use BinaryCrossEntropy");
  }
  if (const Index count = kernel_.class_weights.size(); count != 0 && count != job_.classes) {
    throw py::value_error("class_weight has " + std::to_string(count) + " weights, but there are " +
                          std::to_string(job_.classes) + " classes");
  }
  job_.probabilities = entry_.family == Family::kCrossEntropy && target_.floating() &&
                       Axes(target_).matches(Axes(outputs_[0]));
  if (!job_.probabilities) require_target_per_row();
}

void Call::fit_layer() {
  const Array &weight = outputs_[1], &bias = outputs_[2];
  if (weight.axes() < 2 || Axes(weight).significant() > 2 || weight.extent(1) != job_.columns) {
    throw py::value_error(describe_shape({"weight"}, weight) + ", but " +
                          describe_shape({"hidden"}, outputs_[0]) +
                          ". They must be (classes, D) and (..., D)");
  }
  job_.classes = weight.extent(0);
  if (bias && (Axes(bias).significant() > 1 || Axes(bias).extent(0) != job_.classes)) {
    throw py::value_error(describe_shape({"bias"}, bias) + ", but " +
                          describe_shape({"weight"}, weight) +
                          ". There must be one bias for each class");
  }
}

void Call::fit_mixture() {
  for (int p = 1; p < members_; ++p) {
    if (Axes(outputs_[p]).matches(Axes(outputs_[0])) && outputs_[p].axes() > column_axis_) continue;
    throw py::value_error(describe_shape(output_name(p), outputs_[p]) + ", but " +
                          describe_shape(output_name(0), outputs_[0]) + ". They must be the same");
  }
  if (job_.columns == 0)
    throw py::value_error("a mixture needs a component, but " +
                          describe_shape(output_name(0), outputs_[0]));
  require_target_per_row();
}

void Call::fit_weight() {
  if (Axes(weight_).leads(samples_)) return;
  throw py::value_error(describe_shape({"sample_weight"}, weight_) +
                        ", but the samples have shape " + shape_text(samples_) +
                        ". It must match their leading axes");
}

}  // namespace fusedloss
