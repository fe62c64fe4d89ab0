// Measures rows whose columns are shared out between tasks.
#pragma once

#include "kernels/loops/rows/table.hpp"
#include "kernels/loops/totals.hpp"

namespace fusedloss {

constexpr Index kMostParts = 64;

// A row's columns, cut into a part for each task and those into tiles.
struct Cuts {
  Index span, parts;
  Index width, tiles_each;

  // A part is a multiple of `unit` columns, and a tile has at most `widest`.
  Cuts(Index columns, double nanoseconds, Index widest, Index unit) {
    // A power of two divides evenly between the usual numbers of threads.
    const Index wanted =
        std::bit_floor<std::uint64_t>(std::clamp<Index>(nanoseconds / 4e3, 2, kMostParts));
    span = round_up(ceil_div(columns, wanted), unit);
    parts = ceil_div(columns, span);
    tiles_each = ceil_div(span, widest);
    width = round_up(ceil_div(span, tiles_each), unit);
  }

  Index tile_at(Index column) const { return column / span * tiles_each + column % span / width; }
};

template <class Loss>
concept MeasuresParts = requires(Loss loss, typename Loss::template Stats<Vec<double>> stats) {
  loss.make_additive(stats, stats);
};

template <class Loss>
concept MayMeasureTwice = requires(Loss loss) { loss.measures_twice(); };

template <class Loss>
concept MayResume = requires { &Loss::pivots; };

// Each part keeps running statistics in double, and the parts are merged in order.
template <class Loss, class T>
class PartialStats {
  using Stats = StatsOf<Loss, T>;

 public:
  PartialStats(const Loss& loss, Scratch& scratch, Index parts, Index capacity)
      : loss_(loss),
        parts_(parts),
        capacity_(capacity),
        size_(StatsOf<Loss, double>::size_for(capacity)),
        data_(scratch.take<double>(parts * size_)) {}

  // Leaves the whole rows' statistics in `stats`. each_tile(again, use) must call
  // use(part, whether the tile is its first, tile, spare statistics) for every tile.
  template <class EachTile>
  void measure(Index rows, const Stats& stats, Totals& found, const EachTile& each_tile) const {
    const auto make_additive = [&](auto& a, auto& b) FL_ALWAYS { loss_.make_additive(a, b); };
    Totals checks[kMostParts];
    std::fill_n(checks, parts_, kNoTotals);
    each_tile(false, [&](Index part, bool is_first, auto& tile, const Stats& spare) {
      loss_.measure(tile, spare, checks[part]);
      add(part, is_first, spare, rows, make_additive);
    });
    for (Index part = 0; part < parts_; ++part) {
      found.value += checks[part].value;
      report(found, checks[part].fault);
    }
    total(stats, rows, make_additive);

    if constexpr (MayMeasureTwice<Loss>) {
      if (!loss_.measures_twice()) return;
      const auto as_they_are = [](auto&, auto&) {};
      each_tile(true, [&](Index part, bool is_first, auto& tile, const Stats& spare) {
        const Table<Loss::template Sums, T> sums(spare.field(0), capacity_);
        loss_.measure_again(tile, stats, sums, false);
        add(part, is_first, sums, rows, as_they_are);
      });
      total(loss_.sums(), rows, as_they_are);
    }
  }

 private:
  template <template <class> class Record>
  Table<Record, double> of(Index part) const {
    return {data_ + part * size_, capacity_};
  }

  template <template <class> class Record, class MakeAdditive>
  void add(Index part, bool is_first, const Table<Record, T>& tile, Index rows,
           const MakeAdditive& make_additive) const {
    is_first ? of<Record>(part).copy(tile) : merge(of<Record>(part), tile, rows, make_additive);
  }

  template <template <class> class Record, class MakeAdditive>
  void total(const Table<Record, T>& whole, Index rows, const MakeAdditive& make_additive) const {
    for (Index part = 1; part < parts_; ++part) {
      merge(of<Record>(0), of<Record>(part), rows, make_additive);
    }
    whole.copy(of<Record>(0));
  }

  template <template <class> class Record, class S, class MakeAdditive>
  static void merge(const Table<Record, double>& into, const Table<Record, S>& from, Index rows,
                    const MakeAdditive& make_additive) {
    for (Index r = 0; r < rows; r += kLanes<double>) {
      auto a = into.load(r), b = from.load(r);
      make_additive(a, b);
      into.store_sum(r, a, b);
    }
  }

  const Loss& loss_;
  const Index parts_, capacity_, size_;
  double* const data_;
};

// Lets the gradient of rows in parts resume from what measuring them has left in the caller's
// array.
template <class Loss, class T>
class Resumption {
  using Stats = StatsOf<Loss, T>;

 public:
  Resumption(const Job& job, const Loss& loss, Scratch& scratch, const Cuts& cuts, Index capacity)
      : loss_(loss), cuts_(cuts), pitch_(round_up(capacity, kLanes<T>)) {
    constexpr Index kMostPivots = 1 << 20;
    const Index size = cuts.parts * cuts.tiles_each * pitch_;
    applies_ = MayResume<Loss> && job.want == Want::kGrad && size <= kMostPivots;
    if (applies_ && !job.in_place) pivots_ = scratch.take<T>(size);
  }

  // Whether measuring may write to the gradient at all, and to this tile of it.
  bool keeps() const { return pivots_; }
  bool keeps(auto& tile) const { return pivots_ && applies(tile); }

  // After the tile has been measured.
  void keep(auto& tile, const Stats& own) const {
    if constexpr (MayResume<Loss>) {
      if (keeps(tile)) std::copy_n(Loss::pivots(own), pitch_, pivots_of(tile));
    }
  }

  // Returns whether the tile is now as if it had been measured with its whole rows.
  bool resume(auto& tile, const Stats& whole, const Stats& spare) const {
    if (!applies(tile)) return false;
    if constexpr (MayResume<Loss>) {
      // A job in place could keep nothing, and takes the same steps so as to give the same bits.
      Totals unused = kNoTotals;
      if (!pivots_) loss_.measure(tile, spare, unused);
      loss_.resume(tile, pivots_ ? pivots_of(tile) : Loss::pivots(spare), whole);
    }
    return true;
  }

 private:
  bool applies(auto& tile) const {
    if constexpr (MayResume<Loss>)
      return applies_ && tile.has_grad_in_place() && loss_.resumes(tile);
    return false;
  }

  T* pivots_of(const auto& tile) const {
    return pivots_ + cuts_.tile_at(tile.window.column) * pitch_;
  }

  const Loss& loss_;
  const Cuts cuts_;
  const Index pitch_;
  bool applies_;
  T* pivots_ = nullptr;
};

}  // namespace fusedloss
