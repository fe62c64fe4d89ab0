// The list of kernels. A Python class names the one that it runs.
#include <exception>

#include "kernels/formula/formula.hpp"
#include "kernels/loops/elementwise/elementwise.hpp"
#include "kernels/losses/beta.hpp"
#include "kernels/losses/binary.hpp"
#include "kernels/losses/gamma.hpp"
#include "kernels/losses/heteroscedastic.hpp"
#include "kernels/losses/huber.hpp"
#include "kernels/losses/laplace.hpp"
#include "kernels/losses/negative_binomial.hpp"
#include "kernels/losses/poisson.hpp"
#include "kernels/losses/quantile.hpp"
#include "kernels/losses/row_kernels.hpp"
#include "kernels/losses/squared_error.hpp"
#include "kernels/losses/student_t.hpp"
#include "kernels/losses/tweedie.hpp"
#include "kernels/losses/von_mises.hpp"
#include "kernels/losses/wrapper_kernels.hpp"

namespace fusedloss {
namespace {

template <class Spread>
struct Gaussian {
  template <class T>
  using Loss = Heteroscedastic<T, Spread>;
};

const KernelEntry kKernels[] = {
    elementwise<SquaredError>("squared_error"),
    elementwise<Gaussian<LogSpread<1>>::Loss>("gaussian_log_variance"),
    elementwise<Gaussian<LogSpread<2>>::Loss>("gaussian_log_std"),
    elementwise<Gaussian<PlainSpread<1>>::Loss>("gaussian_variance"),
    elementwise<Gaussian<PlainSpread<2>>::Loss>("gaussian_std"),
    elementwise<Gaussian<SoftplusSpread<1>>::Loss>("gaussian_softplus_variance"),
    elementwise<Gaussian<SoftplusSpread<2>>::Loss>("gaussian_softplus_std"),
    elementwise<Gaussian<ClampedSpread>::Loss>("gaussian_clamped"),
    elementwise<Binary>("binary"),
    elementwise<WithFixed<Binary>::Loss>("binary_fixed"),
    elementwise<FocalBinary>("binary_focal"),
    elementwise<Poisson>("poisson"),
    elementwise<Gamma>("gamma"),
    elementwise<WithFixed<Gamma>::Loss>("gamma_fixed"),
    elementwise<NegativeBinomial>("negative_binomial"),
    elementwise<WithFixed<NegativeBinomial>::Loss>("negative_binomial_fixed"),
    elementwise<Laplace>("laplace"),
    elementwise<WithFixed<Laplace>::Loss>("laplace_fixed"),
    elementwise<StudentT>("student_t"),
    elementwise<WithFixed<StudentT>::Loss>("student_t_fixed"),
    elementwise<Quantile>("quantile"),
    elementwise<Huber>("huber"),
    elementwise<Tweedie>("tweedie"),
    elementwise<Beta>("beta"),
    elementwise<WithFixed<Beta>::Loss>("beta_fixed"),
    elementwise<VonMises>("von_mises"),
    elementwise<WithFixed<VonMises>::Loss>("von_mises_fixed"),
    formula_kernel(),
    gaussian_mixture_kernel(),
    cross_entropy_of_probabilities_kernel(),
    cross_entropy_of_labels_kernel(),
    focal_cross_entropy_kernel(),
    class_statistics_kernel(),
    divergence_kernel(),
    softmax_kernel(),
    softmax_slope_kernel(),
    log_softmax_kernel(),
    logsumexp_kernel(),
    argmax_kernel(),
};

const std::vector<KernelEntry> kAll = [] {
  std::vector<KernelEntry> all = wrapper_kernels();
  all.insert(all.end(), std::begin(kKernels), std::end(kKernels));
  return all;
}();

const Library kLibrary = {kAll.data(), static_cast<int>(kAll.size()), formula_operation,
                          std::uncaught_exceptions};

}  // namespace
}  // namespace fusedloss

const fusedloss::Library* fusedloss_kernels() { return &fusedloss::kLibrary; }
