// Runs a loss over rows. The loss is a class template over float and double, with
//
//   begin(first, rows, totals)        reads those rows' labels and weights
//   measure(tile, stats, totals)      sweeps a tile and leaves statistics for each row
//   finish(stats, rows, totals)       turns whole rows' statistics into `values` and coefficients
//   emit(tile, stats, measured)       writes the gradient, reusing what measure() left if it can
//   overwrites()                      whether the gradient may take the place of its output
//   kSplits, inverse_temperature()    whether a row may be measured in parts, and how they merge
#pragma once

#include "kernels/rowwise/stats.hpp"
#include "kernels/rowwise/tile.hpp"
#include "kernels/weights.hpp"

namespace fusedloss {

template <class Loss, class T, Lanes kWay>
class Rows {
  static constexpr Index W = kLanes<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;
  // Nanoseconds an element.
  static constexpr double kCost = Loss::kCost * 16 / W;

 public:
  static Totals run(const Job& job, const Schedule& schedule, double scale) {
    // A wider row, with its gradient, no longer stays in cache between the sweeps.
    constexpr Index kWidest = kAlong ? Index{1} << 18 : kMaxColumnsAcross;
    if constexpr (Loss::kSplits) {
      if (job.columns > kWidest) return in_parts(job, schedule, scale);
    }
    return whole(job, schedule, scale);
  }

 private:
  static Index tile_rows(const Job& job) {
    // Across the rows a tile stays in the first-level cache. Along them the second will do.
    const Index fit = (kAlong ? 65536 : 16384) / sizeof(T) / std::max<Index>(job.columns, 1);
    const Index unit = kAlong ? W : kCellRegisters * W;
    // Classes that lie far apart are fetched in runs of several cache lines.
    const Index least = kAlong ? 1 : job.outputs[0].column_stride > 64 ? 512 / sizeof(T) : unit;
    // A small job still needs several tiles to share between threads.
    const Index share = std::max<Index>(job.samples / 8, 4096 / std::max<Index>(job.columns, 1));
    const Index rows = std::clamp<Index>(std::min(fit, share), least, 512);
    return std::min(rows < unit ? rows : rows / unit * unit, job.samples);
  }

  static void write_values(const Job& job, const Loss& loss, Index first, Index rows) {
    if (job.values.data) write_samples(job.shape, job.values, first, rows, loss.values);
  }

  // Each task takes whole rows through every step while they are in cache.
  static Totals whole(const Job& job, const Schedule& schedule, double scale) {
    const Index capacity = tile_rows(job);
    const bool emits = job.want >= Want::kGrad;
    const double cost = (job.columns + 6) * kCost;
    return schedule.sum(job.samples, cost, capacity, [&](Index first, Index count) {
      Scratch scratch;
      Loss loss(job, scale, scratch, capacity);
      const Stats<T> stats(scratch, capacity);
      Tile<T, kWay> tile(job, scratch, capacity, job.columns);
      Totals totals = kNoTotals;
      for (const Index end = first + count; first < end; first += capacity) {
        const Index rows = std::min(capacity, end - first);
        loss.begin(first, rows, totals);
        tile.load({first, rows, 0, job.columns}, emits, loss.overwrites());
        loss.measure(tile, stats, totals);
        loss.finish(stats, rows, totals);
        write_values(job, loss, first, rows);
        if (emits) loss.emit(tile, stats, true), tile.store();
      }
      return totals;
    });
  }

  // The tasks share the columns of a few rows: once to measure them, and again for the gradient.
  static Totals in_parts(const Job& job, const Schedule& schedule, double scale) {
    constexpr Index kMostParts = 64;
    const Index capacity = kAlong ? 1 : std::min<Index>(1024 / sizeof(T), job.samples);
    const Index width = kAlong ? 32768 / sizeof(T) : 128;
    const double cost = capacity * job.columns * kCost;
    const Index wanted = std::clamp<Index>(cost / 2e4, 1, kMostParts);
    const Index span = round_up(ceil_div(job.columns, wanted), width),
                parts = ceil_div(job.columns, span);

    Scratch scratch;
    Loss loss(job, scale, scratch, capacity);
    const Stats<T> stats(scratch, capacity);
    const PartialStats<T> partial(parts, capacity, loss.inverse_temperature(), job.columns);
    Tally tally;
    for (Index first = 0; first < job.samples; first += capacity) {
      const Index rows = std::min(capacity, job.samples - first);
      const auto each_tile = [&](bool with_results, const auto& use) {
        schedule.each(parts, cost, [&](Index part) {
          Scratch own;
          Tile<T, kWay> tile(job, own, capacity, width);
          const Stats<T> found(own, capacity);
          found.clear();
          for (Index c = part * span; c < std::min(job.columns, (part + 1) * span); c += width) {
            tile.load({first, rows, c, std::min(width, job.columns - c)}, with_results,
                      loss.overwrites());
            use(part, tile, found);
          }
        });
      };
      Totals totals = kNoTotals, checks[kMostParts];
      loss.begin(first, rows, totals);
      for (Index part = 0; part < parts; ++part) partial.clear(part), checks[part] = kNoTotals;
      each_tile(false, [&](Index part, Tile<T, kWay>& tile, const Stats<T>& found) {
        loss.measure(tile, found, checks[part]);
        partial.add(part, found, rows);
      });
      for (Index part = 0; part < parts; ++part) report(totals, checks[part].fault);
      partial.total(parts, rows, stats);
      loss.finish(stats, rows, totals);
      write_values(job, loss, first, rows);
      tally.add(totals);
      if (job.want < Want::kGrad) continue;
      each_tile(true, [&](Index, Tile<T, kWay>& tile, const Stats<T>&) {
        loss.emit(tile, stats, false), tile.store();
      });
    }
    return tally.totals();
  }
};

// One row goes in each lane if the rows are narrow, or if memory runs across them.
template <class Loss, class T>
Totals run_rows(const Job& job, const Schedule& schedule, double scale) {
  constexpr Index W = kLanes<T>;
  if (job.samples == 0) return kNoTotals;
  const View& view = job.outputs[0];
  const Index step = std::abs(step_of(job.shape, view));
  const bool thin = job.columns < 3 * W;
  const bool crosswise = step != 0 && step < std::abs(view.column_stride) &&
                         job.shape.extent[job.shape.axes - 1] >= W / 2 &&
                         (Loss::kSplits || job.columns <= kMaxColumnsAcross);
  return thin || crosswise ? Rows<Loss, T, Lanes::kAcross>::run(job, schedule, scale)
                           : Rows<Loss, T, Lanes::kAlong>::run(job, schedule, scale);
}

// kWeighAll finds the sum of the rows' weights before their gradients are made.
template <template <class> class Loss, Totals (*kWeighAll)(const Job&, const Schedule&)>
Totals run_rowwise(const Job& job, Runtime& runtime) {
  const Schedule schedule(runtime, Subnormals::kFlush);
  return weigh_and_evaluate(
      job, [&] { return kWeighAll(job, schedule); },
      [&]<class T>(T, double scale) { return run_rows<Loss<T>, T>(job, schedule, scale); });
}

}  // namespace fusedloss
