// Runs a loss over rows. The loss is a class template over float and double, with
//
//   Stats                             the record of what its sweeps find out about a row
//   kCost                             rough nanoseconds a float element on AVX-512
//   a constructor                     from the pass, scratch memory and the most rows at a time
//   begin(rows)                       reads what those rows have besides outputs; gives Totals
//   measure(tile, stats, totals)      sweeps a tile and leaves statistics for each row
//   finish(stats, rows, totals)       turns whole rows' statistics into values and coefficients
//   values()                          each row's weighted value, if the job keeps them
//   emit(tile, stats, measured)       writes the gradient, reusing what measure() left if it can
//   overwrites()                      whether the gradient may take the place of its output
//
// and, if a row may be measured in parts,
//
//   make_additive(a, b)               makes two parts' statistics add up to the whole's
//
// and, if what measure() leaves in the gradient's place can then spare emit() its work,
//
//   resumes(tile)                     whether it does in this tile
//   pivots(stats)                     the number of each row that those contents depend on
//   resume(tile, pivots, stats)       brings them from the tile's own pivots to the whole rows'
//
// and, if some of its sums may need the whole row's statistics,
//
//   measures_twice()                  whether they do
//   Sums, sums()                      their record, no larger than Stats, and the whole rows' table
//   measure_again(tile, stats, sums, measured)
//
// results.hpp has what a loss with further statistics adds.
//
// In float, a total that is not finite has those rows done again in double.
// For a job in place, only emit() may write over the caller's outputs.
#pragma once

#include "kernels/loops/passes.hpp"
#include "kernels/loops/rows/parts.hpp"
#include "kernels/loops/rows/results.hpp"
#include "kernels/loops/rows/tile.hpp"

namespace fusedloss {

template <template <class> class LossOf, class T>
Totals run_rows(const Pass& pass, const Schedule& schedule, Range samples);

template <template <class> class LossOf, class T, Lanes kWay>
class Rows {
  using Loss = LossOf<T>;
  using Stats = StatsOf<Loss, T>;
  static constexpr Index W = kLanes<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;
  static constexpr double kCost = Loss::kCost * 16 / W;
  static constexpr Index kFewRows = 7;

 public:
  static Totals run(const Pass& pass, const Schedule& schedule, Range samples) {
    // A wider row, with its gradient, no longer stays in cache between the sweeps.
    constexpr Index kWidest = kAlong ? Index{1} << 18 : kMaxColumnsAcross;
    if constexpr (MeasuresParts<Loss>) {
      // A few long rows would leave threads idle.
      const bool few =
          kAlong && samples.count <= kFewRows && pass.job.columns * kCost > 5e3 * samples.count;
      if (pass.job.columns > kWidest || few) return in_parts(pass, schedule, samples);
    }
    return whole(pass, schedule, samples);
  }

 private:
  static Index tile_rows(const Job& job, Index samples) {
    // Across the rows a tile stays in the first-level cache. Along them the second will do.
    const Index fit = (kAlong ? 65536 : 16384) / sizeof(T) / std::max<Index>(job.columns, 1);
    const Index unit = kAlong ? W : kCellRegisters * W;
    // Classes that lie far apart are fetched in runs of several cache lines.
    const Index least = kAlong ? 1 : job.outputs[0].column_stride > 64 ? 512 / sizeof(T) : unit;
    // A small job still needs several tiles to share between threads.
    const Index share = std::max<Index>(samples / 8, 4096 / std::max<Index>(job.columns, 1));
    const Index rows = std::clamp<Index>(std::min(fit, share), least, kMaxTileRows);
    return std::min(rows < unit ? rows : rows / unit * unit, samples);
  }

  // Ends the value of some rows, and returns whether their gradient is still to be written. Where
  // float has overflowed, or has rounded a value to a bad one, they are done again in double.
  static bool conclude(const Pass& pass, const Schedule& schedule, const Loss& loss, Range rows,
                       const Totals& found, Tally& tally) {
    const Job& job = pass.job;
    if constexpr (kIsFloat<T>) {
      if (!std::isfinite(found.value + found.weight) || faulty(found)) [[unlikely]] {
        tally.add(run_rows<LossOf, double>(pass, schedule, rows));
        return false;
      }
    }
    tally.add(found);
    store_results(job, loss, 0, rows);
    return job.want >= Want::kGrad;
  }

  // Each task takes whole rows through every step while they are in cache.
  static Totals whole(const Pass& pass, const Schedule& schedule, Range samples) {
    const Job& job = pass.job;
    const Index capacity = tile_rows(job, samples.count);
    const auto run_chunk = [&](Range chunk, const Schedule& own) {
      Scratch scratch(own.shelf());
      Loss loss(pass, scratch, capacity);
      const Stats stats(scratch, capacity);
      Tile<T, kWay> tile(job, scratch, capacity, job.columns);
      Tally tally;
      for (Index first = chunk.first; first < chunk.end(); first += capacity) {
        const Range rows = {first, std::min(capacity, chunk.end() - first)};
        Totals found = loss.begin(rows);
        tile.load({first, rows.count, 0, job.columns}, job.want >= Want::kGrad, loss.overwrites());
        loss.measure(tile, stats, found);
        if constexpr (MayMeasureTwice<Loss>) {
          if (loss.measures_twice()) loss.measure_again(tile, stats, loss.sums(), true);
        }
        loss.finish(stats, rows.count, found);
        if (!conclude(pass, own, loss, rows, found, tally)) continue;
        loss.emit(tile, stats, true);
        tile.store();
      }
      return tally.totals();
    };
    return schedule.sum(usual_chunking(samples, (job.columns + 6) * kCost, capacity), run_chunk);
  }

  static void read_label_logits(const Job& job, const Loss& loss, Range rows) {
    for (Index r = 0; r < rows.count; ++r) {
      const Window label = {rows.first + r, 1, std::max<Index>(loss.labels()[r], 0), 1};
      read_window(job.shape, job.outputs[0], label, Lanes::kAlong, loss.label_logits() + r, 1);
    }
  }

  // How many rows go through in_parts() together.
  static Index rows_in_parts(Index samples) {
    constexpr Index kCell = kCellRegisters * W;
    if (kAlong) return samples <= kFewRows ? samples : 1;
    // Only whole cells can be used where they lie.
    return std::min<Index>(1024 / sizeof(T), samples < kCell ? samples : samples / kCell * kCell);
  }

  // The tasks share the columns of a few rows: once to measure them, and again for the gradient.
  static Totals in_parts(const Pass& pass, const Schedule& schedule, Range samples) {
    const Job& job = pass.job;
    const Index capacity = rows_in_parts(samples.count);
    const double cost = capacity * job.columns * kCost;
    const Cuts cuts(job.columns, cost, kAlong ? 32768 / sizeof(T) : 128, kAlong ? 32 * W : 128);

    Scratch scratch(schedule.shelf());
    Loss loss(pass, scratch, capacity);
    const Stats stats(scratch, capacity);
    const PartialStats<Loss, T> partial(loss, scratch, cuts.parts, capacity);
    const Resumption<Loss, T> resumption(job, loss, scratch, cuts, capacity);
    Tally tally;
    for (Range rows = {samples.first, 0}; rows.end() < samples.end();) {
      rows = {rows.end(), std::min(capacity, rows_in_parts(samples.end() - rows.end()))};
      // Calls use(part, whether the tile is its first, tile, spare statistics) for each tile of
      // these rows.
      const auto each_tile = [&](bool with_results, const auto& use) {
        schedule.each(cuts.parts, cost, [&](Index part, const Schedule& own) {
          Scratch own_scratch(own.shelf());
          Tile<T, kWay> tile(job, own_scratch, capacity, cuts.width);
          const Stats spare(own_scratch, capacity);
          spare.clear();
          const Index end = std::min(job.columns, (part + 1) * cuts.span);
          for (Index c = part * cuts.span; c < end; c += cuts.width) {
            tile.load({rows.first, rows.count, c, std::min(cuts.width, end - c)}, with_results,
                      loss.overwrites());
            use(part, c == part * cuts.span, tile, spare);
          }
        });
      };
      Totals found = loss.begin(rows);
      if constexpr (MayRank<Loss>) {
        if (loss.ranks()) read_label_logits(job, loss, rows);
      }
      partial.measure(rows.count, stats, found, [&](bool, const auto& measure) {
        each_tile(resumption.keeps(),
                  [&](Index part, bool is_first, Tile<T, kWay>& tile, const Stats& spare) {
                    if (!resumption.keeps(tile)) tile.grads[0] = {};
                    measure(part, is_first, tile, spare);
                    resumption.keep(tile, spare);
                  });
      });
      loss.finish(stats, rows.count, found);
      if (!conclude(pass, schedule, loss, rows, found, tally)) continue;
      each_tile(true, [&](Index, bool, Tile<T, kWay>& tile, const Stats& spare) {
        loss.emit(tile, stats, resumption.resume(tile, stats, spare));
        tile.store();
      });
    }
    return tally.totals();
  }
};

// One row goes in each lane if the rows are narrow, or if memory runs across them.
template <template <class> class LossOf, class T>
Totals run_rows(const Pass& pass, const Schedule& schedule, Range samples) {
  constexpr Index W = kLanes<T>;
  const Job& job = pass.job;
  const View& view = job.outputs[0];
  const Index step = std::abs(step_of(job.shape, view));
  // Transposing in pieces is cheap enough to pay for wider rows.
  const bool thin = job.columns < (isa::kPieces > 1 ? 8 : 3) * W;
  const bool crosswise = step != 0 && step < std::abs(view.column_stride) &&
                         job.shape.extent[job.shape.axes - 1] >= W / 2 &&
                         (MeasuresParts<LossOf<T>> || job.columns <= kMaxColumnsAcross);
  return thin || crosswise ? Rows<LossOf, T, Lanes::kAcross>::run(pass, schedule, samples)
                           : Rows<LossOf, T, Lanes::kAlong>::run(pass, schedule, samples);
}

// The second pass of a Loop.
template <template <class> class LossOf>
Totals evaluate_rows(const Pass& pass) {
  const Range all = {0, pass.job.samples};
  return pass.in_double ? run_rows<LossOf, double>(pass, pass.schedule, all)
                        : run_rows<LossOf, float>(pass, pass.schedule, all);
}

}  // namespace fusedloss
