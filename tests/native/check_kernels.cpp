// Runs a kernel library, with no Python, on the cases that cases.py prints.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <map>
#include <numeric>
#include <sstream>
#include <string>
#include <vector>

#include "abi.hpp"

using namespace fusedloss;
using Numbers = std::vector<double>;

Numbers read_numbers() {
  std::size_t count;
  std::cin >> count;
  Numbers numbers(count);
  for (double& x : numbers) {
    std::string word;
    std::cin >> word;
    x = std::stod(word);
  }
  return numbers;
}

std::map<std::string, double> read_options() {
  std::map<std::string, double> given;
  std::size_t count;
  std::cin >> count;
  for (std::string name; count-- > 0 && std::cin >> name;) std::cin >> given[name];
  return given;
}

Numbers in_order(const std::map<std::string, double>& given, std::string names) {
  std::replace(names.begin(), names.end(), ',', ' ');
  std::istringstream words(names);
  Numbers options;
  for (std::string name; words >> name;) options.push_back(given.at(name));
  return options;
}

View view_of(Numbers& numbers, Index rows) {
  View view{};
  view.data = reinterpret_cast<char*>(numbers.data());
  view.type = Type::kFloat64;
  view.flat = true;
  view.has_rows = std::ssize(numbers) > rows;
  view.item_size = view.column_stride = sizeof(double);
  view.strides[0] = sizeof(double) * numbers.size() / rows;
  return view;
}

// By the rule of assert_close in the Python tests.
bool close(const Numbers& actual, const Numbers& expected, double tolerance) {
  double sum = 0, count = 0;
  for (double x : expected) {
    if (!std::isfinite(x) || x == 0) continue;
    sum += std::abs(x);
    ++count;
  }
  return std::equal(actual.begin(), actual.end(), expected.begin(), [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ||
           std::abs(a - b) <= tolerance * (std::abs(b) + sum / count);
  });
}

// The form of a kernel whose target has rows, or has none.
const KernelEntry& find_kernel(const Library& library, const std::string& name, int outputs,
                               bool target_has_rows) {
  return *std::find_if(library.kernels, library.kernels + library.kernel_count,
                       [&](const KernelEntry& kernel) {
                         const Operand& target = kernel.signature.operands[outputs];
                         return name == kernel.signature.name &&
                                (*target.core || target.columns > 1) == target_has_rows;
                       });
}

bool grow(Buffer& buffer, Index bytes) {
  std::free(buffer.data);
  buffer.bytes = (bytes + 63) / 64 * 64;
  buffer.data = std::aligned_alloc(64, buffer.bytes);
  return buffer.data;
}

Status run_serially(Run run, const Job& job) {
  static Shelf shelf = {.grow = grow, .used = 0, .buffers = {}};
  const auto in_turn = [](Runtime* runtime, const Tasks& tasks) {
    for (Index i = 0; i < tasks.count; ++i) tasks.run(tasks.context, i, *runtime->shelf);
  };
  Runtime runtime = {in_turn, [](Runtime*) { return false; }, &shelf};
  Outcome outcome;
  return run(job, runtime, outcome);
}

bool check(const Library& library, const std::string& name, bool in_double, int count,
           double tolerance) {
  bool has_layer;
  std::cin >> has_layer;
  const auto given = read_options();
  const Numbers class_weights = read_numbers();
  Numbers target = read_numbers(), weights = read_numbers();
  const Numbers expected = read_numbers();
  std::vector<Numbers> outputs(count), grads(count), expected_grads(count);
  for (int p = 0; p < count; ++p) {
    outputs[p] = read_numbers();
    expected_grads[p] = read_numbers();
    grads[p].resize(outputs[p].size());
  }

  const std::vector<float> as_float(class_weights.begin(), class_weights.end());
  Settings settings{};
  if (!class_weights.empty()) {
    const double mean = std::reduce(class_weights.begin(), class_weights.end()) / as_float.size();
    settings.class_weights = {class_weights.data(), as_float.data(), mean, 0};
  }

  const Index rows = weights.size();
  const int own_outputs = has_layer ? 1 : count;
  const KernelEntry& kernel = find_kernel(library, name, own_outputs, std::ssize(target) > rows);
  const Numbers options = in_order(given, kernel.signature.options.numbers);
  settings.numbers = options.data();
  const Operand* const operands = kernel.signature.operands;
  Numbers values(rows);
  Job job{};
  job.settings = &settings;
  job.want = Want::kGrad;
  job.in_double = in_double;
  job.divisor = {1, 0};
  job.output_count = count;
  job.target_count = operands[own_outputs].columns;
  job.samples = rows;
  job.shape = job.position_shape = {1, {rows}};
  job.target = view_of(target, rows);
  job.weight = view_of(weights, rows);
  job.values = view_of(values, rows);
  job.columns = outputs[0].size() / rows;
  job.classes = has_layer ? std::ssize(outputs[kBias]) : job.columns;
  job.layer_outputs = job.weight_rows = job.classes;
  for (int p = 0; p < count; ++p) {
    const Index lines = has_layer && p != kHidden ? job.classes : rows;
    job.outputs[p] = view_of(outputs[p], lines);
    job.grads[p] = view_of(grads[p], lines);
  }

  bool right = run_serially(has_layer ? kernel.after_layer : kernel.run, job) == Status::kDone &&
               close(values, expected, tolerance);
  for (int p = 0; p < count; ++p) right &= close(grads[p], expected_grads[p], tolerance);
  return right;
}

int main(int, char** arguments) {
  void* handle = dlopen(arguments[1], RTLD_NOW);
  if (!handle) {
    std::puts(dlerror());
    return 1;
  }
  const Library& library =
      *reinterpret_cast<decltype(&fusedloss_kernels)>(dlsym(handle, "fusedloss_kernels"))();
  int passed = 0, failed = 0, in_double, count;
  double tolerance;
  for (std::string name; std::cin >> name >> in_double >> count >> tolerance;) {
    const bool right = check(library, name, in_double, count, tolerance);
    ++(right ? passed : failed);
    if (!right) std::printf("wrong: %s in %s\n", name.c_str(), in_double ? "double" : "float");
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
