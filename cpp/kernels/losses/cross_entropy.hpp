// Softmax cross-entropy of one row, in the terms of shares.hpp.
//
// The target is q, one-hot for a label, and the class weights are c. Smoothing by e spreads
// u = e sum(q) / (the number of unmasked classes) on each of those, so the row aims at
//   t = (1 - e) c q + u c.
// Since log p = -gap - log(1 + rest),
//   nll  = sum(t gap) + sum(t) log(1 + rest),
//   grad = share sum(t) / (1 + rest) - t.
// No term of the value is negative. At the likeliest class the gradient would cancel, so there
// share / (1 + rest) is written as 1 - rest / (1 + rest), and the 1 is taken against t exactly.
// z_loss adds w z log-sum-exp^2 for a row of weight w, whose gradient is a multiple of the shares.
// For a label, focal_gamma multiplies the nll by F = (1 - p)^gamma. The gradient of F is a multiple
// of that of -log p, and so counts as more mass on the label.
//
// This file has the mathematics. Those in cross_entropy/ gather the sums and spread the gradient.
#pragma once

#include "kernels/loops/signature.hpp"
#include "kernels/losses/focal.hpp"
#include "kernels/losses/shares.hpp"

namespace fusedloss {

// A softcap of 0 is none.
FL_OPTIONS(CrossEntropyOptions, label_smoothing, temperature, softcap, z_loss, focal_gamma,
           ignore_index);

// Capped logits have already been divided by the temperature.
inline double inverse_temperature(const CrossEntropyOptions& options) {
  return options.softcap > 0 ? 1 : 1 / options.temperature;
}

// Sums over a row of the target.
template <class T>
struct TargetSums {
  Vec<T> total;    // of q
  Vec<T> mass;     // of c q
  Vec<T> gap_sum;  // of c q gap
  Vec<T> weight;   // what the row counts in a mean
  Vec<T> label_gap = 0;
};

// Sums over the unmasked classes of a row.
template <class V>
struct UnmaskedSums {
  V count;
  V mass;      // of c
  V mean_gap;  // of c gap / K, since the plain sum overflows for logits masked by the lowest float
};

// For each class, grad = per_share share - per_target c q - per_class c.
template <class T>
struct RowTerms {
  Vec<T> value;
  Vec<T> per_share, per_target, per_class;
  Vec<T> at_label;   // the second term, for a label
  Vec<T> at_leader;  // the first two terms at a share of 1, if that class has all of c q
  Vec<T> curvature;  // the Fisher information is this times share (1 - p)
};

template <class T>
struct Focus {
  Vec<T> factor, log_slope;  // F, and the derivative of log F by the label's nll
  Vec<T> stiffness;          // on the curvature, beside what multiplies the gradient
};

template <class T>
[[gnu::noinline]] Focus<T> focus(Vec<T> nll, double gamma) {
  const PlainExp<T> hit(-nll);
  const Vec<T> miss = -hit.minus_one();
  return {focal_factor(miss, gamma),
          keep(miss > (kIsFloat<T> ? 1e-30 : 1e-290), gamma * hit.value() / miss),
          fma(gamma, hit.value(), 1)};
}

// `scale` multiplies the gradient and the curvature.
template <class T>
FL_INLINE RowTerms<T> cross_entropy(const Normaliser<T>& softmax, const TargetSums<T>& target,
                                    const UnmaskedSums<Vec<T>>& unmasked, double classes,
                                    const CrossEntropyOptions& options, Vec<T> scale) {
  using V = Vec<T>;
  const bool smooths = options.label_smoothing > 0, has_z_loss = options.z_loss > 0;
  const V kept = 1 - options.label_smoothing;

  V own_mass = kept * target.mass, gap_sum = target.gap_sum, uniform = 0, other_mass = 0;
  if (smooths) {
    const V spread = options.label_smoothing * target.total;
    uniform = keep(!softmax.empty, spread / unmasked.count);
    other_mass = uniform * unmasked.mass;
    gap_sum = times_or_zero(kept, gap_sum) + times_or_zero(uniform * classes, unmasked.mean_gap);
    gap_sum += keep(softmax.empty & (spread > 0), kInf);  // no class is left to take it
  }
  V mass = smooths ? own_mass + other_mass : own_mass;
  V value = fma(mass, softmax.log, gap_sum) + softmax.undefined;

  if (options.focal_gamma > 0) {
    const Focus<T> f = focus(target.label_gap + softmax.log, options.focal_gamma);
    value *= f.factor;
    own_mass = fma(own_mass, f.factor, times_or_zero(f.log_slope, value));
    other_mass *= f.factor;
    uniform *= f.factor;
    mass = (own_mass + other_mass) * f.stiffness;
  }

  if (has_z_loss) {
    const V log_sum_exp = fma(softmax.max, inverse_temperature(options), softmax.log);
    const V pull = times_or_zero(options.z_loss * target.weight, log_sum_exp);
    value += times_or_zero(pull, log_sum_exp);
    other_mass += keep(!softmax.empty, 2 * pull);
  }

  const V unit = scale * softmax.inverse;
  const bool has_other = smooths || has_z_loss;
  return {.value = value,
          .per_share = unit * (has_other ? own_mass + other_mass : own_mass),
          .per_target = scale * kept,
          .per_class = scale * uniform,
          .at_label = scale * own_mass,
          .at_leader = unit * (has_other ? fma(-own_mass, softmax.rest, other_mass)
                                         : -own_mass * softmax.rest),
          .curvature = unit * mass * (1 / options.temperature)};
}

}  // namespace fusedloss
