#include "bindings/arguments.hpp"

#include <cstring>

namespace fusedloss {
namespace {

py::handle python_compressed_rows;  // held for the life of the process

// NumPy's, or another library's.
bool is_array(PyObject* object) {
  return is_ndarray(object) ||
         PyObject_HasAttrString(reinterpret_cast<PyObject*>(Py_TYPE(object)), "__dlpack__");
}

}  // namespace

void prepare_arguments() { python_compressed_rows = import_helper("sparse", "compressed_rows"); }

Arguments::Arguments(const Kernel& kernel, py::handle given_outputs, py::handle given_target,
                     py::handle sample_weight, Autograd autograd)
    : kernel(kernel), autograd(autograd), form(&kernel.usual_form()) {
  take_outputs(given_outputs);
  if (given_target && form->target) take_target(given_target);
  find_core_axis();
  find_samples();
  for (int p = 0; p < outputs.size(); ++p) {
    if (!outputs[p] || is_of_target(p)) continue;
    if (*operand(p).core) {
      check_core_output(p);
    } else if (!kernel.layer_outputs) {
      check_number_output(p);
    }
  }
  if (*operand(0).core) {
    check_dimensions();
    if (kernel.layer_outputs) check_layer();
    if (target) kernel.has_target_layer() ? check_target_layer() : choose_form();
  }
  if (!sample_weight.is_none()) weight = take_per_sample(sample_weight, {"sample_weight"});
}

void Arguments::take_outputs(py::handle given) {
  PyObject* const object = given.ptr();
  const int most = form->outputs.size();
  // For a loss with one output, a tuple of numbers is that output's data.
  is_tuple = PyTuple_Check(object) &&
             (most > 1 || (PyTuple_GET_SIZE(object) == 1 && is_array(PyTuple_GET_ITEM(object, 0))));
  if (!is_tuple) {
    if (!kernel.takes_one_array) {
      throw py::type_error(tuple_text() + ", not " + Py_TYPE(object)->tp_name);
    }
    if (most > 1 && PyList_Check(object)) {
      throw py::type_error(tuple_text() +
                           " or as one array. A list could be either: pass tuple(outputs) or "
                           "np.asarray(outputs)");
    }
    outputs.grow_to(1);
    outputs[0] = as_array(given, {"outputs"}, autograd);
    packed = most > 1;
    return;
  }
  const Index count = PyTuple_GET_SIZE(object);
  if (count < kernel.required_outputs || count > most) {
    throw py::value_error(tuple_text() + ", but got one of length " + std::to_string(count));
  }
  outputs.grow_to(count);
  for (int p = 0; p < outputs.size(); ++p) {
    const py::handle member = PyTuple_GET_ITEM(object, p);
    if (p == kHidden && kernel.layer_outputs) {
      outputs[p] = take_input(member, output_name(p), sparse, sparse_parts_);
    } else if (!member.is_none() || !operand(p).optional) {
      outputs[p] = as_array(member, output_name(p), autograd);
    }
  }
}

void Arguments::take_target(py::handle given) {
  target = kernel.has_target_layer()
               ? take_input(given, target_name(), sparse_target, sparse_target_parts_)
               : as_array(given, target_name(), autograd);
  if (kernel.target_count == 1) return;
  PyObject* const object = given.ptr();
  if (PyTuple_Check(object) && PyTuple_GET_SIZE(object) && is_array(PyTuple_GET_ITEM(object, 0))) {
    throw py::type_error(
        kernel.title +
        " takes its target as one array. For a tuple of columns, pass np.stack(target, -1)");
  }
  columns_axis = Axes(target).significant() - 1;
  if (columns_axis >= 0 && target.extent(columns_axis) == kernel.target_count) return;
  throw py::value_error("target has shape " + target.shape_text() + ", but " + kernel.title +
                        " needs " + std::to_string(kernel.target_count) +
                        " numbers for each sample, along the target's last axis");
}

// That of a layer, which may be sparse.
Array Arguments::take_input(py::handle given, Name name, CompressedRows& rows,
                            Reference& parts) const {
  if (is_ndarray(given)) return as_array(given, name, autograd);
  parts = call_python(python_compressed_rows, given);
  if (parts.ptr() == Py_None) return as_array(given, name, autograd);
  const auto part = [&](int i) { return as_array(PyTuple_GET_ITEM(parts.ptr(), i), {""}); };
  const Array values = part(1), columns = part(2), starts = part(3);
  rows = {.values = values.data(),
          .columns = columns.data(),
          .starts = starts.data(),
          .count = std::min(values.extent(0), columns.extent(0)),
          .wide_values = values.dtype.item_size == 8,
          .wide_indices = columns.dtype.item_size == 8};
  return part(0);
}

void Arguments::find_core_axis() {
  const Array& first = outputs[0];
  if (packed) {
    core_axis = Axes(first).significant() - 1;
    if (core_axis >= 0 && first.extent(core_axis) == std::ssize(form->outputs)) return;
    throw py::value_error(has_shape(0) +
                          (target ? " and target has shape " + target.shape_text() : "") +
                          ", but " + tuple_text() + " or as one array whose last axis has length " +
                          std::to_string(form->outputs.size()));
  }
  if (!*operand(0).core) return;
  core_axis = kernel.axis < 0 ? kernel.axis + first.axes() : kernel.axis;
  if (core_axis >= 0 && core_axis < first.axes()) return;
  throw py::value_error("axis " + std::to_string(kernel.axis) +
                        " is out of range: " + has_shape(0));
}

// A sample is a row of the first output, if that has rows, and otherwise an element of the target.
void Arguments::find_samples() {
  if (target && !*operand(0).core) return samples.assign(target, columns_axis);
  samples.assign(outputs[0], core_axis);
  if (*operand(0).core || !samples.scalar()) return;
  for (int p = 1; p < outputs.size(); ++p) samples.grow_to(Axes(outputs[p]));
}

void Arguments::check_number_output(int member) const {
  const Axes axes(outputs[member], core_axis);
  if (axes.matches(samples) || axes.scalar() || (member > 0 && axes.broadcasts_to(samples))) return;
  const bool is_like_target = target && columns_axis < 0;
  const std::string owner = is_like_target ? "the target" : "the samples";
  const std::string rule = packed ? "Without its last axis it must have the shape of " + owner
                           : member == 0 ? "It must have the shape of " + owner + " or be a scalar"
                                         : "It must be a scalar, or have the axes of " + owner +
                                               ", each of the same length or of length 1";
  throw py::value_error(has_shape(member) + ", but " +
                        (is_like_target ? "target has shape " : "the samples have shape ") +
                        samples.text() + ". " + rule);
}

bool Arguments::shared_fits(int member) {
  const Array& array = outputs[member];
  const char* const core = operand(member).core;
  const int count = std::strlen(core);
  bool fits = array.axes() >= count && Axes(array).significant() <= count;
  for (int i = 0; fits && i < count; ++i) fits = bind(core[i], array.extent(i), member);
  return fits;
}

bool Arguments::rows_fit(const Array& array, char letter, int member) {
  return array.axes() > core_axis && bind(letter, array.extent(core_axis), member) &&
         (member == 0 || Axes(array, core_axis).matches(samples));
}

void Arguments::check_core_output(int member) {
  const Operand& wanted_as = operand(member);
  if (wanted_as.shared ? shared_fits(member) : rows_fit(outputs[member], *wanted_as.core, member))
    return;

  std::string found, wanted;
  for (int p = 0; p <= member; ++p) {
    std::vector<std::string> letters(!operand(p).shared, "...");
    for (const char* letter = operand(p).core; *letter; ++letter) letters.emplace_back(1, *letter);
    if (p < member) found += (p ? " and " : "") + has_shape(p);
    wanted += (p ? ", " : "") + kernel.output_names[p] + " " + listed(letters);
  }
  throw py::value_error(has_shape(member) + ", but " + found + ". The shapes must be: " + wanted);
}

// False if the dimension has another length already.
bool Arguments::bind(char letter, Index length, int member) {
  const Dimension* dimensions = kernel.signature().dimensions;
  int i = 0;
  while (dimensions[i].letter != letter) ++i;
  Length& known = lengths_[i];
  if (known.value < 0) known = {length, member};
  return known.value == length;
}

Index Arguments::dimension(char letter) const {
  const Dimension* dimensions = kernel.signature().dimensions;
  for (int i = 0; i < std::ssize(lengths_); ++i) {
    if (letter && dimensions[i].letter == letter) return lengths_[i].value;
  }
  return 0;
}

void Arguments::check_dimensions() const {
  for (int i = 0; i < std::ssize(lengths_); ++i) {
    const Dimension& wanted = kernel.signature().dimensions[i];
    if (!wanted.letter || lengths_[i].value >= wanted.least) continue;
    throw py::value_error(kernel.title + " needs " + wanted.requirement + ", but " +
                          has_shape(lengths_[i].member) + wanted.advice);
  }
  if (kernel.class_count == 0 || kernel.class_count == dimension('K')) return;
  throw py::value_error(kernel.signature().options.per_class +
                        (" has " + std::to_string(kernel.class_count)) +
                        " weights, but there are " + std::to_string(dimension('K')) + " classes");
}

void Arguments::check_layer() const {
  const auto error = [&](int member, const std::string& reason) {
    return py::value_error(has_shape(member) + ", but " + reason);
  };
  if (dimension('K')) {
    if (!outputs.has(kOffset)) return;
    throw py::value_error(
        "an offset would move only the first class's logit, so classes take none");
  }
  const std::string count = "the loss has " + std::to_string(kernel.layer_outputs) + " output(s)";
  if (dimension('R') > kernel.layer_outputs)
    throw error(kWeight, count + ", so it may have no more rows");
  if (outputs.has(kBias) && dimension('P') != kernel.layer_outputs) throw error(kBias, count);
  if (outputs.has(kOffset) && !Axes(outputs[kOffset]).matches(samples)) {
    throw error(kOffset, "the offset must have the samples' shape " + samples.text());
  }
}

void Arguments::check_target_layer() {
  const bool has_weight = outputs.has(kTargetWeight), has_bias = outputs.has(kTargetBias);
  if (has_weight && rows_fit(target, 'E', kTargetWeight) && shared_fits(kTargetWeight) &&
      (!has_bias || shared_fits(kTargetBias))) {
    return;
  }
  std::vector<std::string> shapes = {target.shape_text()};
  for (const int p : {kTargetWeight, kTargetBias}) {
    if (outputs.has(p)) shapes.push_back(outputs[p].shape_text());
  }
  throw py::value_error("the target's members have the shapes " + listed(shapes) + ", but " +
                        has_shape(kHidden) + " and " + has_shape(kWeight) +
                        ". The teacher's layer must be X (..., E), weight (K, E), bias (K), with "
                        "the student's samples and classes");
}

bool Arguments::target_fits(const Operand& wanted) const {
  if (wanted.content == Content::kProbabilities && !target.dtype.floating()) return false;
  return *wanted.core ? Axes(target).matches(Axes(outputs[0]))
                      : Axes(target, columns_axis).matches(samples);
}

void Arguments::choose_form() {
  for (const Form& candidate : kernel.forms) {
    form = &candidate;
    if (target_fits(*candidate.target)) return;
  }
  std::string choices;
  for (const Form& candidate : kernel.forms) {
    const Operand& wanted = *candidate.target;
    choices += choices.empty() ? "shape " : ", or shape ";
    choices += *wanted.core ? outputs[0].shape_text() : samples.text();
    if (wanted.content == Content::kProbabilities) choices += " and a floating-point dtype";
    if (columns_axis >= 0) choices += " before its last axis";
    if (dimension('K') && wanted.content != Content::kReal)
      choices += std::string(" for ") + wanted.name;
  }
  throw py::value_error("target has shape " + target.shape_text() + ", but " + has_shape(0) +
                        ". The target must have " + choices);
}

Array Arguments::take_per_sample(py::handle object, Name name) const {
  Array array = as_array(object, name, autograd);
  const Axes axes(array);
  if (axes.leads(samples) || axes.broadcasts_to(samples)) return array;
  throw py::value_error(name.str() + " has shape " + array.shape_text() +
                        ", but the samples have shape " + samples.text() +
                        ". It must match their leading axes, or have all their axes, each of the "
                        "same length or of length 1");
}

bool Arguments::promotes_to_double() const {
  bool any_strong = false, wide = false;
  const auto promote = [&](const Array& array) {
    if (!array || array.weak) return;
    any_strong = true;
    wide |= array.dtype.type >= Type::kFloat64;  // float64, or an integer
  };
  for (int p = 0; p < outputs.size(); ++p) promote(outputs[p]);
  if (target && form->target->content == Content::kReal && target.dtype.floating()) promote(target);
  return wide || !any_strong;
}

std::string Arguments::tuple_text() const {
  return kernel.title + " takes its outputs as a tuple " + listed(kernel.output_names);
}

std::string Arguments::has_shape(int member) const {
  const std::string name = output_name(member).str();
  const bool named = is_tuple && *operand(member).core;
  return name + (named ? " (" + kernel.output_names[member] + ")" : "") + " has shape " +
         outputs[member].shape_text();
}

}  // namespace fusedloss
