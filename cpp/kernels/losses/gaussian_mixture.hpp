// A mixture of Gaussians with weights softmax(logits). With z = (mean - y) / std,
//   nll = logsumexp(logits) - logsumexp(joint) + log(2 pi) / 2,   joint = logits - log std - z^2
//   / 2.
// With the posterior softmax(joint), the gradients are weight - posterior, posterior z / std and
// posterior (1 - z^2).
#pragma once

#include "kernels/rowwise/shares.hpp"
#include "kernels/rowwise/targets.hpp"

namespace fusedloss {

template <class T>
class GaussianMixture {
  using V = Vec<RowGroup<T>>;

 public:
  static constexpr bool kSplits = false;
  static constexpr double kCost = 0.5;
  T* values;

  GaussianMixture(const Job& job, double scale, Scratch& scratch, Index rows)
      : job_(job), scale_(scale), targets_(scratch, rows), joint_(scratch, rows) {
    for (T** array : {&values, &y_, &factor_, &per_weight_, &per_posterior_, &at_top_}) {
      *array = scratch.take<T>(round_up(rows, kRowPadding));
    }
  }

  bool overwrites() const { return true; }

  void begin(Index first, Index rows, Totals& totals) {
    targets_.read_weights(job_, first, rows, totals);
    read_samples(job_.shape, job_.target, first, rows, y_);
  }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T>& prior, Totals&) const {
    const Plane<T> logits = tile.outputs[0], means = tile.outputs[1], log_stds = tile.outputs[2];
    const Plane<T> joint = tile.work(kJoint), pulls = tile.work(kPulls),
                   widths = tile.work(kWidths);
    const auto sweep = tile.sweep(targets_.live);
    find_max(sweep, logits, prior);
    exponentiate<T>(tile, targets_.live, logits, prior[kMax], 1, tile.work(kPrior), prior);
    const auto body = [=](auto cell, auto y, auto max) FL_ALWAYS {
      const auto logit = cell.load(logits, -kInf), log_std = cell.load(log_stds);
      const ScaledExp inverse_std(-log_std);
      const auto z = inverse_std.times(cell.load(means) - y);
      const auto log = select(logit == -kInf, -kInf, fma(-0.5 * z, z, logit - max - log_std));
      cell.store(joint, log), cell.store(pulls, inverse_std.times(z)),
          cell.store(widths, fma(-z, z, 1));
      return std::array{log};
    };
    sweep.template fold<Max, 1>({joint_[kMax]}, body, y_, prior[kMax]);
    exponentiate<T>(tile, targets_.live, joint, joint_[kMax], 1, joint, joint_);
  }

  void finish(const Stats<T>& stats, Index rows, Totals& totals) {
    RowSum<T> sum(targets_, job_.values.data ? values : nullptr);
    for (Index r = 0; r < rows; r += kLanes<RowGroup<T>>) {
      const Normaliser<T> prior(stats, r), joint(joint_, r);
      const V value = prior.log - joint.log - joint_.at(kMax, r) + kHalfLog2Pi;
      sum.add(r, select(joint.empty, kInf, value) + (prior.inverse - prior.inverse));
      sum.factor(r, scale_).store(factor_ + r);
      prior.inverse.store(per_weight_ + r), joint.inverse.store(per_posterior_ + r);
      (joint.rest * joint.inverse - prior.rest * prior.inverse).store(at_top_ + r);
    }
    totals.value += sum.total();
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T>&, bool) const {
    const Plane<T> prior = tile.work(kPrior), joint = tile.work(kJoint);
    const Plane<T> pulls = tile.work(kPulls), widths = tile.work(kWidths);
    const auto grads = std::to_array(tile.grads), curvatures = std::to_array(tile.curvatures);
    const auto body = [=](auto cell, auto factor, auto per_weight, auto per_posterior,
                          auto at_top) FL_ALWAYS {
      const auto a = cell.load(prior), b = cell.load(joint), posterior = b * per_posterior;
      // A component that leads both would cancel, so it takes the difference of what is left.
      const std::array terms = {select((a == 1) & (b == 1), at_top, fma(a, per_weight, -posterior)),
                                times_or_zero(posterior, cell.load(pulls)),
                                times_or_zero(posterior, cell.load(widths))};
      FL_UNROLL for (int p = 0; p < 3; ++p) {
        if (grads[p].data) cell.store(grads[p], times_or_zero(factor, terms[p]));
        if (curvatures[p].data)
          cell.store(curvatures[p], times_or_zero(factor, terms[p] * terms[p]));
      }
    };
    tile.sweep().each(body, factor_, per_weight_, per_posterior_, at_top_);
  }

 private:
  enum { kPrior, kJoint, kPulls, kWidths };
  const Job& job_;
  double scale_;
  RowTargets<T> targets_;
  Stats<T> joint_;
  T *y_, *factor_, *per_weight_, *per_posterior_, *at_top_;
};

}  // namespace fusedloss
