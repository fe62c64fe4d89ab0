#include "bindings/faults.hpp"

#include <algorithm>
#include <charconv>

namespace fusedloss {
namespace {

// The shortest text that reads back as this element.
std::string number_text(const Array& array, const char* element, double value) {
  char text[32];
  std::to_chars_result written;
  if (array.dtype.type == Type::kFloat64) {
    written = std::to_chars(text, std::end(text), value);
  } else if (array.dtype.floating()) {
    written = std::to_chars(text, std::end(text), static_cast<float>(value));
  } else if (std::abs(value) < 0x1p53) {
    written = std::to_chars(text, std::end(text), static_cast<Index>(value));
  } else {  // a double has rounded it
    std::uint64_t bits;
    std::copy_n(element, sizeof bits, reinterpret_cast<char*>(&bits));
    if (array.dtype.swapped) bits = __builtin_bswap64(bits);
    return value < 0 ? std::to_string(static_cast<Index>(bits)) : std::to_string(bits);
  }
  return std::isnan(value) ? "nan" : std::string(text, written.ptr);
}

// "name[i, j] is value", for the element of `array` that lies over this position.
std::string element_text(Name name, const Array& array, const Index* position, double value) {
  const char* element = array.data();
  std::string index;
  for (int axis = 0; axis < array.axes(); ++axis) {
    const Index i = array.extent(axis) != 1 ? position[axis] : 0;
    element += i * array.stride(axis);
    index += (axis ? ", " : "[") + std::to_string(i);
  }
  return name.str() + index + (index.empty() ? " is " : "] is ") +
         number_text(array, element, value);
}

// "target[i, j] is [a, b]", for a target with several numbers for each sample.
std::string row_text(const Array& target, int columns_axis, const Index* position) {
  py::object row = target.object.object();
  std::string index;
  for (int axis = 0; axis < columns_axis; ++axis) {
    row = row[py::int_(position[axis])];
    index += (axis ? ", " : "[") + std::to_string(position[axis]);
  }
  return "target" + index + (index.empty() ? " is " : "] is ") +
         text_of(row.attr("ravel")().attr("tolist")());
}

std::string rule_text(const Arguments& arguments, const Operand& operand) {
  constexpr std::string_view kLast = "{last}";
  std::string rule = operand.support.rule;
  if (const auto at = rule.find(kLast); at != rule.npos) {
    rule.replace(at, kLast.size(), std::to_string(arguments.dimension('K') - 1));
  }
  return rule;
}

}  // namespace

void raise_fault(const Arguments& arguments, const Fault& fault) {
  // A position counts the samples, and also the columns of a target that has rows.
  const int core_axis = arguments.counted_axis();
  const Axes counted = core_axis >= 0 ? Axes(arguments.outputs[0]) : arguments.samples;
  Index position[kMaxAxes + 1] = {};
  Index rest = fault.position;
  for (int axis = counted.count - 1; axis >= 0; --axis) {
    position[axis] = rest % counted.extents[axis];
    rest /= counted.extents[axis];
  }
  const auto error = [&](const std::string& rule, Name name, const Array& array) {
    return py::value_error(rule + ", but " + element_text(name, array, position, fault.value));
  };

  if (fault.argument == Argument::kWeight) {
    if (core_axis >= 0) std::shift_left(position + core_axis, std::end(position), 1);
    throw error("sample_weight must be finite and not negative", {"sample_weight"},
                arguments.weight);
  }
  if (fault.argument == Argument::kTarget) {
    const std::string rule = "target must " + rule_text(arguments, *arguments.form->target);
    if (arguments.columns_axis < 0) throw error(rule, {"target"}, arguments.target);
    throw py::value_error(rule + ", but " +
                          row_text(arguments.target, arguments.columns_axis, position));
  }
  if (arguments.kernel.layer_outputs) {
    std::vector<std::string> index;
    for (int axis = 0; axis < counted.count; ++axis)
      index.push_back(std::to_string(position[axis]));
    if (fault.argument <= Argument::kSparseTargetIndex) {
      const std::string name = fault.argument == Argument::kSparseIndex ? "X" : "the target's X";
      throw py::value_error(name + " is a damaged sparse matrix: row " + index[0] +
                            " has an index out of range");
    }
    const Signature& own = library().kernels[arguments.form->index].signature;
    const Operand& last = *(std::ranges::find(own.operands, Role::kTarget, &Operand::role) - 1);
    throw py::value_error("the layer's last output must " + rule_text(arguments, last) +
                          ", but for the sample " + listed(index) + " it is " +
                          text_of(py::float_(fault.value)));
  }
  const int member = arguments.outputs.size() - 1;
  if (arguments.packed) position[arguments.core_axis] = arguments.form->outputs.size() - 1;
  throw error("the " + arguments.kernel.output_names.back() + " must " +
                  rule_text(arguments, *arguments.form->outputs.back()),
              arguments.output_name(member), arguments.outputs[member]);
}

}  // namespace fusedloss
