// Runs a kernel library, with no Python, on the cases that cases.py prints.
#include <dlfcn.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

#include "abi.hpp"

using namespace fusedloss;
using Numbers = std::vector<double>;

Numbers read_numbers() {
  std::size_t count;
  std::cin >> count;
  Numbers numbers(count);
  for (std::string word; double& x : numbers) std::cin >> word, x = std::stod(word);
  return numbers;
}

View view_of(Numbers& numbers, Index rows) {
  View view{reinterpret_cast<char*>(numbers.data()), Type::kFloat64, false, true, false, 8, 8, {}};
  view.strides[0] = 8 * numbers.size() / rows;
  return view;
}

// By the rule of assert_close in the Python tests.
bool close(const Numbers& actual, const Numbers& expected, double tolerance) {
  double sum = 0, count = 0;
  for (double x : expected) {
    if (std::isfinite(x) && x != 0) sum += std::abs(x), ++count;
  }
  return std::equal(actual.begin(), actual.end(), expected.begin(), [&](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ||
           std::abs(a - b) <= tolerance * (std::abs(b) + sum / count);
  });
}

bool check(const KernelEntry& kernel, bool in_double, int count, double tolerance) {
  Numbers options = read_numbers(), class_weights = read_numbers(), target = read_numbers();
  Numbers weights = read_numbers(), expected = read_numbers(), values(expected.size());
  const std::vector<float> as_float(class_weights.begin(), class_weights.end());
  Settings settings{};
  std::copy(options.begin(), options.end(), settings.options);
  settings.ignore_index = -100;
  if (!as_float.empty())
    settings.class_weights = class_weights.data(),
    settings.class_weights_as_float = as_float.data();

  Job job{};
  const Index rows = weights.size();
  job.settings = &settings, job.want = Want::kGrad, job.in_double = in_double, job.divisor = 1;
  job.output_count = count, job.samples = rows, job.shape = job.rank_shape = {1, {rows}};
  job.probabilities = std::ssize(target) > rows;
  job.target = view_of(target, rows), job.weight = view_of(weights, rows),
  job.values = view_of(values, rows);
  std::vector<Numbers> outputs(count), grads(count), expected_grads(count);
  for (int p = 0; p < count; ++p) {
    outputs[p] = read_numbers(), expected_grads[p] = read_numbers(),
    grads[p].resize(outputs[p].size());
  }
  job.columns = outputs[0].size() / rows;
  job.classes = kernel.family == Family::kLinear ? std::ssize(outputs[2]) : job.columns;
  for (int p = 0; p < count; ++p) {
    const Index lines = kernel.family == Family::kLinear && p > 0 ? job.classes : rows;
    job.outputs[p] = view_of(outputs[p], lines), job.grads[p] = view_of(grads[p], lines);
  }

  Runtime serial = {[](Runtime*, Index tasks, double, void (*task)(void*, Index), void* context) {
                      for (Index i = 0; i < tasks; ++i) task(context, i);
                    },
                    [](Runtime*) { return false; }};
  Totals totals;
  bool right =
      kernel.run(job, serial, totals) == Status::kDone && close(values, expected, tolerance);
  for (int p = 0; p < count; ++p) right &= close(grads[p], expected_grads[p], tolerance);
  return right;
}

int main(int, char** arguments) {
  void* handle = dlopen(arguments[1], RTLD_NOW);
  if (!handle) return std::puts(dlerror()), 1;
  const Library& library =
      *reinterpret_cast<decltype(&fusedloss_kernels)>(dlsym(handle, "fusedloss_kernels"))();
  int passed = 0, failed = 0, in_double, count;
  double tolerance;
  for (std::string name; std::cin >> name >> in_double >> count >> tolerance;) {
    const auto named = [&](const KernelEntry& kernel) { return name == kernel.name; };
    const bool right =
        check(*std::find_if(library.kernels, library.kernels + library.kernel_count, named),
              in_double, count, tolerance);
    ++(right ? passed : failed);
    if (!right) std::printf("wrong: %s in %s\n", name.c_str(), in_double ? "double" : "float");
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed > 0 || passed == 0;
}
