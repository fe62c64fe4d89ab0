// The divergence as the row loops call it. The output is the student's logits, whose softmax is s,
// and the target is the teacher's, whose softmax is p.
//
// For every beta, a class's gradient is slope - s (the sum of the slopes), where the slope is s - p
// for KL(p | s), and s log(s / p) for KL(s | p). A mixture needs both normalisers before its terms,
// so it is measured twice.
#pragma once

#include "kernels/loops/rows/results.hpp"
#include "kernels/loops/rows/row_weights.hpp"
#include "kernels/loops/rows/table.hpp"
#include "kernels/losses/cross_entropy/curvature.hpp"
#include "kernels/losses/divergence/comparison.hpp"
#include "kernels/losses/leader.hpp"

namespace fusedloss {

template <class T>
class DivergenceRows {
  using Rows = RowGroup<T>;
  using V = Vec<Rows>;
  enum { kDivergence, kMode, kTargetMode, kCount };

 public:
  static constexpr Statistic kStatistics[kCount] = {{.name = "divergence", .has_grad = true},
                                                    {.name = "mode", .is_whole = true},
                                                    {.name = "target_mode", .is_whole = true}};
  template <class F>
  struct Stats {
    Comparison<F> both;  // a is the student for KL(s | p), and otherwise the teacher
    Leader<F> mode, target_mode;
  };
  // Of a mixture's terms. Its slopes are added up apart at the student's maximum and below it.
  template <class F>
  struct Sums {
    F value, top_slope, low_slope;
  };
  static constexpr double kCost = 0.4;

  DivergenceRows(const Pass& pass, Scratch& scratch, Index rows)
      : pass_(pass),
        options_(options_of<DivergenceOptions>(pass.job)),
        cooling_(1 / options_.temperature),
        weights_(pass.job, scratch, rows),
        sums_(scratch, rows),
        rows_(scratch, rows) {}

  bool overwrites() const { return false; }
  bool measures_twice() const { return options_.beta > 0 && options_.beta < 1; }
  const T* values() const { return statistic(kDivergence); }
  const T* statistic(int number) const { return rows_.results[number]; }
  const Table<Sums, T>& sums() const { return sums_; }
  Totals begin(Range rows) const { return weights_.read(pass_, rows); }

  bool is_live(Index row) const { return weights_.live[row] != 0; }
  void copy_row(Index row, const DivergenceRows& other, Index other_row) const {
    weights_.copy_row(row, other.weights_, other_row);
  }
  void end_copying(Index rows) const { weights_.mark_live(rows); }

  template <Lanes kWay>
  void measure(Tile<T, kWay>& tile, const Stats<T*>& stats, Totals&) const {
    const Job& job = pass_.job;
    const T* const live = weights_.live;
    if (has_statistic(job, kMode)) find_leader(tile, live, tile.outputs[0], stats.mode);
    if (has_statistic(job, kTargetMode)) find_leader(tile, live, tile.target, stats.target_mode);
    if (!wants_divergence()) return;
    const auto [a, b] = sides(tile);
    find_max(tile.sweep(live), a.logits.plane, stats.both.a.max);
    find_max(tile.sweep(live), b.logits.plane, stats.both.b.max);
    exponentiate(tile, a.logits, a.shares, stats.both.a);
    exponentiate(tile, b.logits, b.shares, stats.both.b);
    for (Index r = 0; r < tile.window.rows; r += kLanes<Rows>) normalise(stats.both, r, cooling_);
    compare(tile, stats.both, true);
  }

  FL_INLINE void make_additive(Stats<Vec<double>>& a, Stats<Vec<double>>& b) const {
    fusedloss::make_additive<T>(a.both, b.both, cooling_);
    fusedloss::make_additive(a.mode, b.mode);
    fusedloss::make_additive(a.target_mode, b.target_mode);
  }

  template <Lanes kWay>
  void measure_again(Tile<T, kWay>& tile, const Stats<T*>& stats, const Sums<T*>& sums,
                     bool measured) const {
    if (!wants_divergence()) return;
    if (!measured) find_shares_again(tile, stats.both);
    mix(tile, stats.both, sums);
  }

  void finish(const Stats<T*>& stats, Index rows, Totals& totals) const {
    std::copy_n(stats.mode.column, rows, rows_.results[kMode]);
    std::copy_n(stats.target_mode.column, rows, rows_.results[kTargetMode]);
    if (!wants_divergence()) return;
    const Comparison<T*>& both = stats.both;
    RowSum<T> total(weights_, pass_.job.values.data ? rows_.results[kDivergence] : nullptr);
    for (Index r = 0; r < rows; r += kLanes<Rows>) {
      const Normaliser<Rows> a(both.a, r), b(both.b, r);
      // A row with every class masked has no distribution to compare with the other's.
      const V undefined =
          a.undefined + b.undefined + keep((a.empty & !b.empty) | (b.empty & !a.empty), kNaN);
      const V sum = rows_at(both.sum, r), excess = rows_at(both.excess, r);
      total.add(r,
                (measures_twice() ? rows_at(sums_.value, r) : divergence(sum, excess)) + undefined);
      if (pass_.job.want >= Want::kGrad) keep_gradient(both, r, is_reverse() ? a : b, undefined);
    }
    total.add_to(totals);
  }

  template <Lanes kWay>
  void emit(Tile<T, kWay>& tile, const Stats<T*>& stats, bool measured) const {
    if (!measured) {
      find_shares_again(tile, stats.both);
      T* const unused = tile.row_work();
      measures_twice() ? mix(tile, stats.both, {unused, unused, unused})
                       : compare(tile, stats.both, false);
    }
    const Plane<T> logits = tile.outputs[0], shares = tile.work(kStudentShares);
    const Plane<T> slopes = teacher_shares(tile), grad = tile.grads[0];
    if (tile.curvatures[0].data) emit_curvature<T>(tile, shares, weights_.live, rows_.curvature);
    const auto body = [=](auto cell, auto factor, auto per_share, auto leader, auto at_leader,
                          auto live) FL_ALWAYS {
      const auto usual = fma(cell.load(shares), per_share, cell.load(slopes));
      cell.store(grad,
                 keep(live != 0, factor * select(cell.load(logits) == leader, at_leader, usual)));
    };
    tile.sweep().each(body, rows_.factor, rows_.per_share, rows_.leader, rows_.at_leader,
                      weights_.live);
  }

 private:
  template <class F>
  struct PerRow {
    F results[kCount];
    F factor, per_share;
    F leader;  // the student's maximum, where its gradient would cancel, and otherwise NaN
    F at_leader;
    CurvatureCoefficients<F> curvature;
  };
  struct Side {
    Logits<T> logits;
    Plane<T> shares;
  };
  enum { kStudentShares, kTeacherShares };  // the tile's work planes

  bool is_reverse() const { return options_.beta == 1; }
  bool wants_divergence() const {
    const Job& job = pass_.job;
    return !job.statistic_count || job.values.data || job.want >= Want::kGrad;
  }

  // The slopes then take their place. They wait in the gradient's, unless that holds the logits.
  template <Lanes kWay>
  Plane<T> teacher_shares(Tile<T, kWay>& tile) const {
    const Plane<T> grad = tile.grads[0];
    const bool is_free = grad.data && grad.data != tile.outputs[0].data && !tile.ragged();
    return is_free ? grad : tile.work(kTeacherShares);
  }

  // a and b.
  template <Lanes kWay>
  std::array<Side, 2> sides(Tile<T, kWay>& tile) const {
    const Side student = {{tile.outputs[0], weights_.live, cooling_}, tile.work(kStudentShares)};
    const Side teacher = {{tile.target, weights_.live, cooling_}, teacher_shares(tile)};
    return is_reverse() ? std::array{student, teacher} : std::array{teacher, student};
  }

  template <Lanes kWay>
  void find_shares_again(Tile<T, kWay>& tile, const Comparison<T*>& both) const {
    const auto [a, b] = sides(tile);
    exponentiate_again(tile, a.logits, a.shares, both.a.max);
    exponentiate_again(tile, b.logits, b.shares, both.b.max);
  }

  // Folds use(cell, a, b, c, per_row...) over the tile, whose shares are in their planes.
  template <std::size_t N, Lanes kWay, class Use, class... Row>
  void fold_classes(Tile<T, kWay>& tile, const Comparison<T*>& both, std::array<T*, N> sums,
                    const Use use, const Row*... per_row) const {
    const std::array<Side, 2> side = sides(tile);
    const T cooling = cooling_;
    const auto body = [=](auto cell, auto a_inverse, auto b_inverse, auto centre, auto shift,
                          auto... own) FL_ALWAYS {
      const Difference logits(cell.load(side[1].logits.plane, -kInf),
                              cell.load(side[0].logits.plane, -kInf));
      return use(cell, cell.load(side[0].shares) * a_inverse, cell.load(side[1].shares) * b_inverse,
                 log_ratio(logits, centre, cooling, shift), own...);
    };
    tile.sweep(weights_.live)
        .template fold<Sum, N>(sums, body, both.a_inverse, both.b_inverse, both.centre, both.shift,
                               per_row...);
  }

  // Leaves the slopes of KL(a | b) if they are wanted, and with `keeps_sums` completes `both`.
  template <Lanes kWay>
  void compare(Tile<T, kWay>& tile, const Comparison<T*>& both, bool keeps_sums) const {
    const Plane<T> logits = tile.outputs[0], slopes = teacher_shares(tile);
    T* const spare = tile.row_work();
    const auto kept = [&](T* sums) { return keeps_sums ? sums : spare; };
    if (!is_reverse()) {
      const bool stores = !measures_twice();
      const auto terms_of = [=](auto cell, auto p, auto s, auto c) FL_ALWAYS {
        const ClassTerms terms(p, s, c);
        if (stores) cell.store(slopes, terms.excess);
        return std::array{terms.value, terms.excess};
      };
      return fold_classes<2>(tile, both, {kept(both.sum), kept(both.excess)}, terms_of);
    }
    const auto terms_of = [=](auto cell, auto s, auto p, auto c, auto top) FL_ALWAYS {
      const ClassTerms terms(s, p, c);
      const auto leads = cell.load(logits, -kInf) == top;
      cell.store(slopes, -weighted(s, c));
      return std::array{terms.value, terms.excess, keep(!leads, weighted(s, c)), keep(leads, c)};
    };
    fold_classes<4>(tile, both, {kept(both.sum), kept(both.excess), kept(both.lead), spare},
                    terms_of, both.a.max);
    for (Index r = 0; keeps_sums && r < tile.window.rows; r += kLanes<Rows>) {
      const V others = rows_at(both.a.low_sum, r) * rows_at(both.a_inverse, r);
      fma(-others, rows_at(spare, r), rows_at(both.lead, r)).store(both.lead + r);
    }
  }

  // The mixture's terms and slopes. The excess is taken out of c first.
  template <Lanes kWay>
  void mix(Tile<T, kWay>& tile, const Comparison<T*>& both, const Sums<T*>& sums) const {
    const Plane<T> logits = tile.outputs[0], slopes = teacher_shares(tile);
    const double beta = options_.beta;
    const auto terms_of = [=](auto cell, auto p, auto s, auto c, auto excess, auto top) FL_ALWAYS {
      const MixedTerms terms(p, s, c - excess, beta);
      const auto leads = cell.load(logits, -kInf) == top;
      cell.store(slopes, terms.slope);
      return std::array{terms.value, keep(leads, terms.slope), keep(!leads, terms.slope)};
    };
    fold_classes<3>(tile, both, {sums.value, sums.top_slope, sums.low_slope}, terms_of, both.excess,
                    both.b.max);
  }

  // The gradients add up to 0, so a confident student's leader gets minus the sum of the others'.
  FL_INLINE void keep_gradient(const Comparison<T*>& both, Index r, const Normaliser<Rows>& student,
                               V undefined) const {
    const V excess = rows_at(both.excess, r), others = student.rest * student.inverse;
    V slopes = excess, leader = select(student.rest < 0.5, student.max, kNaN), at_leader = 0;
    if (is_reverse()) {
      slopes = rows_at(both.sum, r) - excess;
      at_leader = rows_at(both.lead, r) * student.inverse;
    } else if (measures_twice()) {
      const V top = rows_at(sums_.top_slope, r), low = rows_at(sums_.low_slope, r);
      slopes = top + low;
      at_leader = fma(top, others, -low * student.inverse);
    } else {
      leader = kNaN;  // s - p has not cancelled
    }
    const V factor = weights_.grad_factor(r, pass_.grad_scale * cooling_) + undefined;
    factor.store(rows_.factor + r);
    (-slopes * student.inverse).store(rows_.per_share + r);
    leader.store(rows_.leader + r);
    at_leader.store(rows_.at_leader + r);
    // The curvature is the Hessian's diagonal where the student equals the teacher.
    const double mixing = measures_twice() ? options_.beta * (1 - options_.beta) : 1;
    (factor * student.inverse * (mixing * cooling_)).store(rows_.curvature.factor + r);
    student.inverse.store(rows_.curvature.inverse + r);
    others.store(rows_.curvature.not_leader + r);
  }

  const Pass& pass_;
  const DivergenceOptions options_;
  const double cooling_;  // the inverse of the temperature
  const RowWeights<T> weights_;
  const Table<Sums, T> sums_;
  const Table<PerRow, T> rows_;
};

}  // namespace fusedloss
