#include "kernels/linear/product.hpp"

#include "kernels/eigen.hpp"
#include "kernels/scratch.hpp"

namespace fusedloss {
namespace {

// Packs into the thread's scratch memory; Eigen's own blocking would allocate for every product.
// The fixed block sizes also keep the order of the sums the same on every machine.
template <class T>
struct Blocking : Eigen::internal::level3_blocking<T, T> {
  Blocking(Scratch& scratch, Index rows, Index columns, Index depth) {
    const auto even_share = [](Index size, Index most, Index unit) {
      const Index blocks = (size + most - 1) / most;
      return std::min(size, ((size + blocks - 1) / blocks + unit - 1) / unit * unit);
    };
    this->m_kc = even_share(depth, 1536 / sizeof(T), 8);
    this->m_mc = even_share(rows, 384, 48);
    this->m_nc = even_share(columns, 1024, 8);
    this->m_blockA = scratch.take<T>(this->m_mc * this->m_kc + 64);
    this->m_blockB = scratch.take<T>(this->m_nc * this->m_kc + 64);
  }
};

template <int kOrderA, int kOrderB, class T>
void multiply(Matrix<T> sum, Matrix<T> a, Matrix<T> b) {
  const Index depth = kOrderA == Eigen::RowMajor ? a.columns : a.rows;
  if (sum.rows == 0 || sum.columns == 0 || depth == 0) return;
  Scratch scratch;
  Blocking<T> blocking(scratch, sum.columns, sum.rows, depth);  // Eigen works on the transpose
  using Product =
      Eigen::internal::general_matrix_matrix_product<Eigen::Index, T, kOrderA, false, T, kOrderB,
                                                     false, Eigen::RowMajor, 1>;
  Product::run(sum.rows, sum.columns, depth, a.data, a.pitch, b.data, b.pitch, sum.data, 1,
               sum.pitch, T(1), blocking);
}

}  // namespace

template <class T>
void add_product(Matrix<T> sum, Matrix<T> a, Matrix<T> b) {
  multiply<Eigen::RowMajor, Eigen::RowMajor>(sum, a, b);
}

template <class T>
void add_product_with_transpose(Matrix<T> sum, Matrix<T> a, Matrix<T> b) {
  multiply<Eigen::RowMajor, Eigen::ColMajor>(sum, a, b);
}

template <class T>
void add_transposed_product(Matrix<T> sum, Matrix<T> a, Matrix<T> b) {
  multiply<Eigen::ColMajor, Eigen::RowMajor>(sum, a, b);
}

#define FL_INSTANTIATE(name)                                       \
  template void name(Matrix<float>, Matrix<float>, Matrix<float>); \
  template void name(Matrix<double>, Matrix<double>, Matrix<double>)
FL_INSTANTIATE(add_product);
FL_INSTANTIATE(add_product_with_transpose);
FL_INSTANTIATE(add_transposed_product);

}  // namespace fusedloss
