// Runs a row loss on hidden weight' + bias, a block of rows at a time, so that the logits of all
// the rows never exist. The loss is one for rows.hpp that measures in parts, and also has
//
//   is_live(row)                        whether a row that begin() has read counts
//   copy_row(row, other, other_row)     takes over what another instance has read for a row
//   end_copying(rows)                   in place of begin(), after those copies
//
// and, if its logits may be screened,
//
//   labelled_softmax()                  what screen.hpp must know about it
//
// A target with rows is the input of a second layer, whose logits are the loss's target.
#pragma once

#include <optional>
#include <variant>

#include "kernels/loops/linear/backward.hpp"
#include "kernels/loops/linear/forward.hpp"
#include "kernels/loops/linear/narrow.hpp"
#include "kernels/loops/linear/screen.hpp"
#include "kernels/loops/passes.hpp"
#include "kernels/loops/rows/parts.hpp"
#include "kernels/loops/rows/results.hpp"
#include "kernels/loops/rows/tile.hpp"

namespace fusedloss {

// Takes a range of samples through the layer.
template <class Loss, class T, Lanes kWay>
class RowBlocks {
  using Stats = StatsOf<Loss, T>;
  static constexpr bool kMayScreen = kMayHaveIntegerDots && kIsFloat<T> && kWay == Lanes::kAcross &&
                                     requires(Loss loss) { loss.labelled_softmax(); };
  using OwnScreen = std::conditional_t<kMayScreen, Screen, std::monostate>;

 public:
  RowBlocks(const Pass& pass, const Schedule& schedule, const LinearSizes<T>& sizes,
            LayerGrad<T> grad)
      : job_(pass.job),
        schedule_(schedule),
        sizes_(sizes),
        parts_(sizes.forward),
        capacity_(sizes.block_rows),
        scratch_(schedule.shelf()),
        reader_(pass, scratch_, capacity_),
        loss_(pass, scratch_, capacity_),
        stats_(scratch_, capacity_),
        partial_(loss_, scratch_, parts_.count, capacity_),
        samples_(scratch_.take<Index>(capacity_)),
        layer_(Layer::of_outputs(job_), sizes, scratch_) {
    if (has_target_layer(job_)) target_layer_.emplace(Layer::of_target(job_), sizes, scratch_);
    if constexpr (kMayScreen) {
      if (OwnScreen::suits(job_)) screen_.emplace(job_, schedule, sizes, scratch_);
    }
    if (job_.want < Want::kGrad) return;
    backward_.emplace(job_, schedule, sizes, grad, scratch_);
    kept_ = scratch_.take<T>(sizes.size_for(job_.classes));
    if (target_layer_) kept_target_ = scratch_.take<T>(sizes.size_for(job_.classes));
    zeros_ = scratch_.take<T>(job_.columns);
    std::fill_n(zeros_, job_.columns, 0);
  }

  Totals run(Range samples) {
    Index next = samples.first;
    do {
      next = collect({next, samples.end() - next});
      if (rows_ > 0) measure();
      if (backward_) differentiate();
    } while (next < samples.end());
    return tally_.totals();
  }

 private:
  // Where the logits of a tile come from.
  enum class Source { kKept, kProduct, kScreen };

  Matrix<T> hidden() const { return layer_.rows({0, rows_}); }

  // Gathers unmasked rows until the block is full, and returns the next sample. A masked row never
  // enters a product, where 0 * NaN would poison the weight's gradient.
  Index collect(Range left) {
    Index next = left.first;
    for (rows_ = 0; next < left.end() && rows_ < capacity_;) {
      const Range samples = piece(next, capacity_ - rows_, left.end());
      const Index first_row = rows_;
      Totals found = reader_.begin(samples);
      for (Index i = 0; i < samples.count; ++i) {
        if (reader_.is_live(i)) {
          loss_.copy_row(rows_, reader_, i);
          samples_[rows_++] = samples.first + i;
        } else {
          store_masked_results<Loss>(job_, samples.first + i);
          store_hidden_grads(samples.first + i, {zeros_, 1, job_.columns, 0});
        }
      }
      each_run({first_row, rows_ - first_row}, [&](Range rows, Index sample) {
        report(found, layer_.read(job_.shape, sample, rows));
        if (target_layer_) report(found, target_layer_->read(job_.shape, sample, rows));
      });
      tally_.add(found);
      next = samples.end();
      schedule_.check_interrupt();
    }
    loss_.end_copying(rows_);
    return next;
  }

  // Calls use(rows, their first sample) for each run of rows that are consecutive samples.
  template <class Use>
  void each_run(Range rows, const Use& use) const {
    for (Index first = rows.first, end = first; first < rows.end(); first = end) {
      while (end < rows.end() && samples_[end] - samples_[first] == end - first) ++end;
      use(Range{first, end - first}, samples_[first]);
    }
  }

  void store_hidden_grads(Index sample, Matrix<T> grads) const {
    const View& view = job_.grads[kHidden];
    if (!view.data) return;
    const Window window = {sample, grads.rows, 0, grads.columns};
    write_window(job_.shape, view, window, Lanes::kAlong, grads.data, grads.pitch);
  }

  // In memory for all the classes if that is kept, and else in a task's own.
  LogitTile<T> logits_of(Range classes, T* kept, T* own) const {
    const Index pitch = sizes_.pitch_for(kept ? job_.classes : parts_.tile_width);
    if (kWay == Lanes::kAlong) {
      return {classes, kWay, {kept ? kept + classes.first : own, rows_, classes.count, pitch}};
    }
    return {
        classes, kWay, {kept ? kept + classes.first * pitch : own, classes.count, rows_, pitch}};
  }

  // Calls use(part, whether the tile is its first, tile, spare statistics) for each tile.
  template <class Use>
  void each_tile(Source source, const Use& use) const {
    const auto run_part = [&](Index part, const Schedule& own) {
      Scratch scratch(own.shelf());
      const Index size = kept_ ? 0 : sizes_.size_for(parts_.tile_width);
      T* const own_logits = scratch.take<T>(size * (target_layer_ ? 2 : 1));
      const Stats spare(scratch, capacity_);
      spare.clear();
      Tile<T, kWay> tile(job_, scratch, capacity_, parts_.tile_width);
      const auto run_tiles = [&](const auto& fill) {
        parts_.each_tile(part, own, [&](Range classes) {
          const LogitTile<T> logits = logits_of(classes, kept_, own_logits);
          const LogitTile<T> target = logits_of(classes, kept_target_, own_logits + size);
          fill(logits, target);
          tile.window = {0, rows_, classes.first, classes.count};
          tile.outputs[0] = {logits.matrix.data, logits.matrix.pitch};
          tile.target = {target.matrix.data, target.matrix.pitch};
          use(part, classes.first == parts_.part(part).first, tile, spare);
        });
      };
      if constexpr (kMayScreen) {
        if (source == Source::kScreen) {
          const typename OwnScreen::Part screen(*screen_, part, scratch);
          return run_tiles([&](const auto& logits, const auto&) { screen.fill(logits); });
        }
      }
      const auto room = layer_.room(scratch);
      const auto target_room = target_layer_ ? target_layer_->room(scratch) : room;
      run_tiles([&](const auto& logits, const auto& target) {
        if (source == Source::kKept) return;
        layer_.fill(logits, room);
        if (target_layer_) target_layer_->fill(target, target_room);
      });
    };
    const Index depth = source == Source::kKept ? 0 : job_.columns;
    schedule_.each(parts_.count, product_cost(rows_, job_.classes, depth), run_part,
                   parts_.most_threads);
  }

  void measure_from(Source source) const {
    Totals unused = kNoTotals;
    partial_.measure(rows_, stats_, unused, [&](bool again, const auto& use) {
      each_tile(again && kept_ ? Source::kKept : source, use);
    });
  }

  // False if the block is left to the product in floating point.
  bool screen() {
    if constexpr (kMayScreen) {
      if (!screen_ || !screen_->begin(hidden(), loss_.labelled_softmax())) return false;
      if constexpr (MayRank<Loss>)
        std::copy_n(screen_->label_logits(), rows_, loss_.label_logits());
      measure_from(Source::kScreen);
      return screen_->was_accurate();
    }
    return false;
  }

  void measure() {
    is_screened_ = screen();
    if (!is_screened_) {
      layer_.begin(rows_);
      if (target_layer_) target_layer_->begin(rows_);
      if constexpr (MayRank<Loss>) {
        if (loss_.ranks() && job_.classes > std::min(parts_.tile_width, parts_.part_width)) {
          layer_.pick(loss_.labels(), loss_.label_logits(), schedule_.shelf());
        }
      }
      measure_from(Source::kProduct);
    }
    Totals found = kNoTotals;
    loss_.finish(stats_, rows_, found);
    tally_.add(found);
    each_run({0, rows_}, [&](Range rows, Index sample) {
      store_results(job_, loss_, rows.first, {sample, rows.count});
    });
  }

  void differentiate() {
    const bool has_leeway = is_screened_ && rows_ > 0;
    Scratch scratch(schedule_.shelf());
    const Index pitch = round_up(rows_, kLanes<T>), parts = has_leeway ? parts_.count : 0;
    const Matrix<T> squares = {scratch.take<T>(parts * pitch), parts, rows_, pitch};
    std::fill_n(squares.data, parts * pitch, 0);
    each_tile(Source::kKept, [&](Index part, bool, Tile<T, kWay>& tile, const Stats&) {
      tile.grads[0] = tile.outputs[0];
      loss_.emit(tile, stats_, false);
      tile.grads[0] = {};
      const Range classes = {tile.window.column, tile.window.columns};
      if (has_leeway) add_squares(logits_of(classes, kept_, nullptr).matrix, squares.row(part));
    });
    Leeway leeway;
    if constexpr (kMayScreen) {
      if (has_leeway) {
        add_rows(squares.some_rows({1, parts - 1}), squares.data);
        leeway = {.tolerances = screen_->tolerances(), .squares = squares.data};
      }
    }
    const Matrix<T> by_hidden =
        backward_->run(logits_of({0, job_.classes}, kept_, nullptr), hidden(), leeway);
    if (!by_hidden.data) return;
    each_run({0, rows_}, [&](Range rows, Index sample) {
      store_hidden_grads(sample, by_hidden.some_rows(rows));
    });
  }

  const Job& job_;
  const Schedule& schedule_;
  const LinearSizes<T>& sizes_;
  const ClassParts& parts_;
  const Index capacity_;
  Scratch scratch_;
  const Loss reader_, loss_;  // of a run of samples, and of the block
  const Stats stats_;
  const PartialStats<Loss, T> partial_;
  Index* const samples_;  // where each row of the block came from
  Forward<T> layer_;
  std::optional<Forward<T>> target_layer_;
  std::optional<OwnScreen> screen_;
  std::optional<Backward<T>> backward_;
  T *kept_ = nullptr, *kept_target_ = nullptr;  // the block's logits, for its gradient
  T* zeros_ = nullptr;
  Index rows_ = 0;
  bool is_screened_ = false;
  Tally tally_;
};

template <class Loss, class T>
Totals run_linear(const Pass& pass) {
  const Job& job = pass.job;
  const LinearSizes<T> sizes(job);
  Scratch scratch(pass.schedule.shelf());
  const LayerGrads<T> grads(job, scratch, sizes);
  const auto run_range = [&](Range samples, Index place, const Schedule& own) {
    return sizes.way == Lanes::kAlong
               ? RowBlocks<Loss, T, Lanes::kAlong>(pass, own, sizes, grads[place]).run(samples)
               : RowBlocks<Loss, T, Lanes::kAcross>(pass, own, sizes, grads[place]).run(samples);
  };
  const Chunking chunking = {.samples = {0, job.samples},
                             .nanoseconds_each = 0.04 * job.classes * (job.columns + 1),
                             .size = sizes.range_rows,
                             .most_threads = sizes.most_threads};
  const Totals totals = sizes.ranges == 1 ? run_range(chunking.samples, 0, pass.schedule)
                                          : pass.schedule.sum(chunking, run_range, [](Range) {});
  for (Index i = 1; i < sizes.ranges; ++i) grads[0].add(grads[i], job.classes, job.columns);
  if (!faulty(totals)) grads[0].store(job, pass.schedule);
  return totals;
}

// The second pass of a Loop.
template <template <class> class LossOf>
Totals evaluate_linear(const Pass& pass) {
  return again_if_not_finite(pass, [](const Pass& own) {
    return own.in_double ? run_linear<LossOf<double>, double>(own)
                         : run_linear<LossOf<float>, float>(own);
  });
}

// With few classes, or sparse rows, a matrix product has nothing to reuse.
template <const Loop& kOfLogits, const Loop& kOfLayer>
Status run_classes_after_layer(const Job& job, Runtime& runtime, Outcome& outcome) {
  const bool is_narrow = job.sparse.values || job.classes <= kMostNarrowOutputs;
  return (is_narrow ? run_after_layer<kOfLogits> : run_loop<kOfLayer>)(job, runtime, outcome);
}

}  // namespace fusedloss
