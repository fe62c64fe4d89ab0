// X' diag(weights) X for a sparse X, which SciPy forms many times more slowly.
#pragma once

#include <pybind11/numpy.h>

#include "abi.hpp"
#include "bindings/python.hpp"

namespace fusedloss {

template <class T>
using Plain = py::array_t<T, py::array::c_style | py::array::forcecast>;

// Adds it to the lower triangle of `sum`. X is in CSR form, with sorted columns and no duplicates.
inline void add_sparse_gram(py::array_t<double, py::array::c_style> sum, Plain<double> values,
                            Plain<std::int32_t> columns, Plain<Index> starts,
                            Plain<double> weights) {
  const Index width = sum.shape(0), count = std::min(values.size(), columns.size());
  const std::int32_t* const column = columns.data();
  const Index* const start = starts.data();
  const bool fits =
      sum.size() == width * width && starts.size() == weights.size() + 1 &&
      std::all_of(column, column + count, [&](Index j) { return j >= 0 && j < width; }) &&
      std::all_of(start, start + starts.size(), [&](Index i) { return i >= 0 && i <= count; });
  if (!fits) throw py::value_error("X is a damaged sparse matrix: an index is out of range");

  double* const total = sum.mutable_data();
  const double *const value = values.data(), *const weight = weights.data();
  for (Index row = 0, rows = weights.size(); row < rows; ++row) {
    for (Index i = start[row]; i < start[row + 1]; ++i) {
      const double weighted = weight[row] * value[i];
      double* const line = total + column[i] * width;
      for (Index j = start[row]; j <= i; ++j) line[column[j]] += weighted * value[j];
    }
  }
}

}  // namespace fusedloss
