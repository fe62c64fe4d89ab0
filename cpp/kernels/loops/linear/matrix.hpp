// A matrix in plain memory, and the loops along its rows.
#pragma once

#include <algorithm>

#include "kernels/memory/convert.hpp"

namespace fusedloss {

// Row-major.
template <class T>
struct Matrix {
  T* data;
  Index rows, columns, pitch;

  T* row(Index r) const { return data + r * pitch; }
  Matrix some_rows(Range part) const { return {row(part.first), part.count, columns, pitch}; }
  Matrix some_columns(Range part) const { return {data + part.first, rows, part.count, pitch}; }
};

// The piece of at most `size` that starts at `first`, in a range that ends at `end`.
inline Range piece(Index first, Index size, Index end) {
  return {first, std::min(size, end - first)};
}

// One vector's place in a line. In a partial one, only the first `count` lanes are in the line.
template <class T, bool kPartial>
struct Place {
  Index first;
  int count;

  FL_INLINE Vec<T> load(const T* line) const {
    return kPartial ? Vec<T>::load(line + first, count, 0) : Vec<T>::load(line + first);
  }
  FL_INLINE void store(T* line, Vec<T> x) const {
    kPartial ? x.store(line + first, count) : x.store(line + first);
  }
};

// Calls body(place) for each vector of a line.
template <class T, class Body>
FL_INLINE void for_each_place(Index length, const Body& body) {
  constexpr int W = kLanes<T>;
  Index first = 0;
  for (; first + W <= length; first += W) body(Place<T, false>{first, W});
  if (first < length) body(Place<T, true>{first, int(length - first)});
}

// Adds the rows of a matrix to `sum`.
template <class T, class S>
void add_rows(Matrix<T> matrix, S* __restrict sum) {
  constexpr Index kRun = 8;  // rows that are added in T before they join a sum of S
  for (Index first = 0; first < matrix.rows; first += kRun) {
    const Index end = std::min(matrix.rows, first + kRun);
    for_each_place<T>(matrix.columns, [&](auto place) FL_ALWAYS {
      Vec<T> run = 0;
      for (Index r = first; r < end; ++r) run += place.load(matrix.row(r));
      T lanes[kLanes<T>];
      run.store(lanes);
      for (int i = 0; i < place.count; ++i) sum[place.first + i] += lanes[i];
    });
  }
}

// Adds the squares of the rows to `sum`, which has room for whole vectors.
template <class T>
void add_squares(Matrix<T> matrix, T* sum) {
  for (Index r = 0; r < matrix.rows; r += 4) {
    const Index end = std::min(matrix.rows, r + 4);
    for_each_place<T>(matrix.columns, [&](auto place) FL_ALWAYS {
      Vec<T> run = Vec<T>::load(sum + place.first);
      for (Index i = r; i < end; ++i)
        run = fma(place.load(matrix.row(i)), place.load(matrix.row(i)), run);
      run.store(sum + place.first);
    });
  }
}

template <class T>
double sum_in_double(const T* line, Index length) {
  Wide<T> sum = 0;
  for_each_place<T>(length, [&](auto place) FL_ALWAYS { sum += widen(place.load(line)); });
  return sum_lanes(sum);
}

template <class T>
T sum_of_squares(const T* line, Index length) {
  Vec<T> sum = 0;
  for_each_place<T>(
      length, [&](auto place) FL_ALWAYS { sum = fma(place.load(line), place.load(line), sum); });
  return sum_lanes(sum);
}

}  // namespace fusedloss
