// Eigen's matrix product, on the calling thread. It has a translation unit to itself.
#pragma once

#include "abi.hpp"

namespace fusedloss {

// Row-major.
template <class T>
struct Matrix {
  T* data;
  Index rows, columns, pitch;
};

template <class T>
void add_product(Matrix<T> sum, Matrix<T> a, Matrix<T> b);  // sum += a b
template <class T>
void add_product_with_transpose(Matrix<T> sum, Matrix<T> a, Matrix<T> b);  // sum += a b'
template <class T>
void add_transposed_product(Matrix<T> sum, Matrix<T> a, Matrix<T> b);  // sum += a' b

}  // namespace fusedloss
