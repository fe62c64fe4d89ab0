#include "bindings/kernel.hpp"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <bit>

namespace fusedloss {
namespace {

std::vector<std::string> split_names(const char* text) {
  std::vector<std::string> names(*text ? 1 : 0);
  for (; *text; ++text) {
    if (*text == ',') {
      names.emplace_back();
    } else if (*text != ' ') {
      names.back() += *text;
    }
  }
  return names;
}

// The power of two to take out of these weights: 0 for ordinary ones, and otherwise that of the
// middle of their range, so that neither end leaves the range of a double in a product.
int middle_exponent(const std::vector<double>& weights) {
  double least = kInf, largest = 0;
  for (const double weight : weights) {
    if (weight > 0) least = std::min(least, weight);
    largest = std::max(largest, weight);
  }
  if (largest == 0 || (largest > 0x1p-20 && largest < 0x1p20 && least > 0x1p-500)) return 0;
  return std::max((std::ilogb(least) + std::ilogb(largest)) / 2, std::ilogb(largest) - 900);
}

const Operand& target_of(const Signature& signature) {
  return *std::ranges::find(signature.operands, Role::kTarget, &Operand::role);
}

// The loss keeps its target and its options. With classes, K counts the layer's outputs. Otherwise
// P does, and the weight has a row for the first R of them. A target of logits becomes a second
// layer, of width E.
Signature after_layer(Signature signature) {
  const Operand target = target_of(signature);
  const bool has_classes = *signature.operands[0].core;
  const Operand operands[] = {
      {.name = "X", .core = "D"},
      {.name = "weight", .core = has_classes ? "KD" : "RD", .shared = true},
      {.name = "bias", .core = has_classes ? "K" : "P", .shared = true, .optional = true},
      {.name = "offset", .optional = true},
      target,
      {},
      {}};
  std::ranges::copy(operands, signature.operands);
  if (!has_classes) signature.dimensions[0] = {.letter = 'R', .least = 1, .requirement = "a row"};
  signature.dimensions[1] = {.letter = 'D'};
  signature.dimensions[2] = {.letter = 'P', .least = -1};
  if (*target.core) {
    const Operand second_layer[] = {
        {.name = "weight", .core = "KE", .shared = true, .optional = true},
        {.name = "bias", .core = "K", .shared = true, .optional = true},
        {.name = "X", .role = Role::kTarget, .core = "E"}};
    std::ranges::copy(second_layer, signature.operands + kTargetWeight);
    signature.dimensions[2] = {.letter = 'E', .least = -1};
  }
  signature.results.curvature = nullptr;
  return signature;
}

Signature along_vector(Signature signature) {
  const Operand target = target_of(signature);
  const Operand last = *(&target_of(signature) - 1);
  const Operand operands[] = {
      {.name = "output", .repeats = true, .support = last.support}, target, {}};
  std::ranges::copy(operands, signature.operands);
  return signature;
}

Precision precision_named(const std::optional<std::string>& name) {
  if (!name) return Precision::kByWeight;
  return name == "medium" ? Precision::kMedium
         : name == "high" ? Precision::kHigh
                          : Precision::kHighest;
}

}  // namespace

std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return "(" + text + ")";
}

std::vector<std::pair<std::string, int>> operations() {
  std::vector<std::pair<std::string, int>> all;
  while (true) {
    const OperationEntry entry = library().operation(all.size());
    if (!entry.name) return all;
    all.emplace_back(entry.name, entry.arity);
  }
}

Kernel::Kernel(const std::string& name, std::string title, std::vector<std::string> output_names,
               const py::dict& options, bool in_double, int layer_outputs, bool along_vector,
               const std::optional<std::string>& precision)
    : title(std::move(title)),
      output_names(std::move(output_names)),
      in_double(in_double),
      layer_outputs(layer_outputs) {
  find_forms(name, {.after_layer = layer_outputs > 0, .along_vector = along_vector});
  for (const Operand* output : usual_form().outputs) {
    required_outputs += !output->optional;
    shares_outputs |= output->shared;
    takes_one_array &= !*output->core || usual_form().outputs.size() == 1;
  }
  if (const Operand* target = usual_form().target) target_count = target->columns;
  take_options(options);
  settings.precision = precision_named(precision);
  settings.offset_output = along_vector ? layer_outputs / 2 : 0;  // the first after the vector
}

void Kernel::find_forms(const std::string& name, Variant variant) {
  const int count = output_names.size();
  for (int index = 0; index < library().kernel_count; ++index) {
    const Signature& own = library().kernels[index].signature;
    if (name != own.name || !Form{index, variant, nullptr}.run()) continue;
    const Signature derived = variant.after_layer    ? after_layer(own)
                              : variant.along_vector ? along_vector(own)
                                                     : own;
    Form& form = forms.emplace_back(Form{index, variant, std::make_unique<Signature>(derived)});
    const Signature& signature = *form.signature;
    std::vector<std::string> expected;
    for (const Operand& operand : signature.operands) {
      if (!operand.name) break;
      if (operand.role == Role::kTarget) {
        form.target = &operand;
        continue;
      }
      const int copies = operand.repeats ? std::clamp(count, 1, kMaxOutputs) : 1;
      form.outputs.insert(form.outputs.end(), copies, &operand);
      expected.insert(expected.end(), copies, operand.name);
    }
    // A layer before classes has no offset, and so no name for one or for what follows it.
    const bool lacks_offset = layer_outputs && *own.operands[0].core;
    if (count == (lacks_offset ? Index{kOffset} : std::ssize(form.outputs))) continue;
    throw py::type_error(title + " declares the outputs " + listed(output_names) +
                         ", but the kernel '" + name + "' takes " + listed(expected));
  }
  if (forms.empty()) {
    throw py::type_error(title + " declares the kernel '" + name +
                         "', which is not listed in cpp/kernels/library.cpp");
  }
}

void Kernel::take_options(const py::dict& options) {
  const OptionNames& names = signature().options;
  const std::vector<std::string> number_names = split_names(names.numbers);
  std::vector<std::string> expected = number_names, given;
  for (const char* name : {names.per_class, names.axis, names.program}) {
    if (name) expected.push_back(name);
  }
  for (const auto& item : options) given.push_back(item.first.cast<std::string>());
  if (!std::is_permutation(given.begin(), given.end(), expected.begin(), expected.end())) {
    throw py::type_error(title + " declares the options " + listed(given) + ", but the kernel '" +
                         signature().name + "' takes " + listed(expected));
  }

  for (const std::string& name : number_names) {
    numbers_.push_back(py::float_(options[name.c_str()]));
    in_double |= too_extreme_for_float(numbers_.back());
  }
  settings.numbers = numbers_.data();
  if (names.axis) axis = std::clamp<double>(py::float_(options[names.axis]), -1e9, 1e9);
  if (names.per_class && !options[names.per_class].is_none()) {
    take_class_weights(options[names.per_class]);
  }
  if (names.program) take_program(options[names.program]);
}

void Kernel::rescale(
    const std::vector<std::array<double, sizeof(Rescaling) / sizeof(double)>>& rows) {
  if (rows.size() != output_names.size() || *usual_form().outputs[0]->core) {
    throw py::value_error(title + " cannot be rescaled in this way");
  }
  rescalings_.resize(rows.size());
  std::ranges::transform(rows, rescalings_.begin(),
                         [](const auto& row) { return std::bit_cast<Rescaling>(row); });
  settings.rescalings = rescalings_.data();
  in_double = true;
}

void Kernel::take_class_weights(py::handle weights) {
  using Doubles = py::array_t<double, py::array::c_style | py::array::forcecast>;
  const auto array = weights.cast<Doubles>();
  class_count = array.size();
  class_weights_.assign(array.data(), array.data() + class_count);
  if (std::ranges::count(class_weights_, 1.0) == class_count) return;

  const int exponent = middle_exponent(class_weights_);
  double sum = 0;
  for (double& weight : class_weights_) {
    weight = std::ldexp(weight, -exponent);
    sum += weight;
    in_double |= too_extreme_for_float(weight);
  }
  class_weights_as_float_.assign(class_weights_.begin(), class_weights_.end());
  settings.class_weights = {.as_double = class_weights_.data(),
                            .as_float = class_weights_as_float_.data(),
                            .mean = sum / class_count,
                            .exponent = exponent};
}

void Kernel::take_program(py::handle program) {
  std::vector<std::array<std::int32_t, 5>> steps;
  int value_length, registers, check_length, check_register;
  std::tie(steps, constants_, results_, value_length, registers, target_count, check_length,
           check_register) =
      program.cast<std::tuple<decltype(steps), decltype(constants_), decltype(results_), int, int,
                              int, int, int>>();

  const int outputs = layer_outputs ? layer_outputs : output_names.size();
  const int first_temporary = target_count + outputs + constants_.size();
  const int operation_count = operations().size();
  const auto is_register = [&](int r) { return r >= 0 && r < registers; };
  const auto is_temporary = [&](int r) { return r >= first_temporary && r < registers; };
  bool valid = value_length >= 0 && value_length <= std::ssize(steps) &&
               (results_.size() == 1 || std::ssize(results_) == 1 + outputs) &&
               std::ranges::all_of(results_, is_temporary);
  valid &= target_count >= 1 && target_count <= kMaxTargets && check_length >= 0 &&
           check_length < std::max(value_length, 1) &&
           (check_length == 0 || is_temporary(check_register));
  for (const auto& [operation, result, a, b, c] : steps) {
    valid &= operation >= 0 && operation < operation_count && is_temporary(result) &&
             is_register(a) && is_register(b) && is_register(c);
    instructions_.push_back({operation, result, {a, b, c}});
  }
  if (!valid) throw py::value_error("the program of " + title + " does not fit its outputs");

  results_.resize(1 + outputs, results_[0]);  // a program for the value alone has no gradients
  settings.program = {.instructions = instructions_.data(),
                      .constants = constants_.data(),
                      .results = results_.data(),
                      .value_length = value_length,
                      .length = int(steps.size()),
                      .constant_count = int(constants_.size()),
                      .register_count = registers,
                      .check_length = check_length,
                      .check_register = check_register};
}

}  // namespace fusedloss
