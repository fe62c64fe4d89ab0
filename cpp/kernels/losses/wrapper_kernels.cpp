#include "kernels/losses/wrapper_kernels.hpp"

#include "kernels/loops/elementwise/elementwise.hpp"
#include "kernels/losses/location_scale/likelihood.hpp"
#include "kernels/losses/location_scale/ranked_score.hpp"
#include "kernels/losses/negative_binomial.hpp"
#include "kernels/losses/poisson.hpp"
#include "kernels/losses/zero_inflated.hpp"

namespace fusedloss {
namespace {

template <template <class> class Counts>
struct Inflated {
  template <class T>
  using Loss = ZeroInflated<T, Counts<T>>;
};

// The kernels of a score of a location and a scale.
template <class Score>
struct Scored {
  template <class T>
  using Loss = LogScaled<T, Score>;
  template <class T>
  using WithAnySpread = AnySpread<T, Score>;
  template <class T>
  using WithFixed = Fixed<Loss<T>>;
};

}  // namespace

std::vector<KernelEntry> wrapper_kernels() {
  return {
      elementwise<Inflated<Poisson>::Loss>("zero_inflated_poisson"),
      elementwise<Inflated<NegativeBinomial>::Loss>("zero_inflated_negative_binomial"),
      elementwise<Inflated<WithFixed<NegativeBinomial>::Loss>::Loss>(
          "zero_inflated_negative_binomial_fixed"),
      elementwise<Scored<Likelihood<LogNormalFamily>>::Loss>("log_normal"),
      elementwise<Scored<Likelihood<LogNormalFamily>>::WithFixed>("log_normal_fixed"),
      elementwise<Scored<Likelihood<WeibullFamily>>::Loss>("weibull"),
      elementwise<Scored<Likelihood<WeibullFamily>>::WithFixed>("weibull_fixed"),
      elementwise<Scored<Censored<GaussianFamily>>::WithAnySpread>("censored_gaussian"),
      elementwise<Scored<Censored<GaussianFamily>>::WithFixed>("censored_gaussian_fixed"),
      elementwise<Scored<Censored<LaplaceFamily>>::Loss>("censored_laplace"),
      elementwise<Scored<Censored<LaplaceFamily>>::WithFixed>("censored_laplace_fixed"),
      elementwise<Scored<Censored<LogNormalFamily>>::Loss>("censored_log_normal"),
      elementwise<Scored<Censored<LogNormalFamily>>::WithFixed>("censored_log_normal_fixed"),
      elementwise<Scored<Censored<WeibullFamily>>::Loss>("censored_weibull"),
      elementwise<Scored<Censored<WeibullFamily>>::WithFixed>("censored_weibull_fixed"),
      elementwise<Scored<RankedScore<GaussianFamily>>::WithAnySpread>("crps_gaussian"),
      elementwise<Scored<RankedScore<GaussianFamily>>::WithFixed>("crps_gaussian_fixed"),
      elementwise<Scored<RankedScore<LaplaceFamily>>::Loss>("crps_laplace"),
      elementwise<Scored<RankedScore<LaplaceFamily>>::WithFixed>("crps_laplace_fixed"),
      elementwise<Scored<RankedScore<LogNormalFamily>>::Loss>("crps_log_normal"),
      elementwise<Scored<RankedScore<LogNormalFamily>>::WithFixed>("crps_log_normal_fixed"),
  };
}

}  // namespace fusedloss
