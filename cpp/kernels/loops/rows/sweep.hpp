// The loops over a tile of rows. A loop's body is written once, for a Cell, and runs with the
// lanes of a vector either along one row or across as many rows as there are lanes.
#pragma once

#include <array>
#include <cstring>

#include "kernels/memory/views.hpp"

namespace fusedloss {

template <class T>
struct Plane {
  T* data = nullptr;
  Index pitch = 0;
};

// Where the next tile's counterpart of a cell is in memory, as steps in bytes.
struct Ahead {
  std::uintptr_t address = 0;
  Index row_step = 0, column_step = 0, lane_step = 0;
};

// Across the rows, a tile has at most this many columns.
constexpr Index kMaxColumnsAcross = 1024;
constexpr Index kMaxTileRows = 512;

template <class T>
constexpr auto kColumnNumbers = [] {
  std::array<T, kMaxColumnsAcross> numbers{};
  for (Index i = 0; i < kMaxColumnsAcross; ++i) numbers[i] = i;
  return numbers;
}();

// Some registers' worth of a tile: the next columns of a row, or the next rows of a column. In a
// partial cell only the first `count` lanes are in the row.
template <class T, Lanes kWay, bool kPartial = false>
struct Cell {
  using S = Scalar<T>;
  using V = Vec<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;
  Index row, column;
  int count = 0;

  FL_INLINE S* in(Plane<S> plane) const {
    return plane.data + (kAlong ? row * plane.pitch + column : column * plane.pitch + row);
  }
  FL_INLINE V load(Plane<S> plane, V fill = 0) const { return at(in(plane), fill); }
  FL_INLINE void store(Plane<S> plane, V x) const {
    if constexpr (kPartial) return x.store(in(plane), count);
    x.store(in(plane));
  }
  // This cell's share of an array with an element for each column.
  FL_INLINE V of_column(const S* array) const {
    return kAlong ? at(array + column, 0) : V(array[column]);
  }
  FL_INLINE V column_number() const {
    const S* const numbers = kColumnNumbers<S>.data();
    return kAlong ? V::load(numbers) + V(column) : V(numbers[column]);
  }
  FL_INLINE void prefetch(Ahead ahead) const {
    const auto address = ahead.address + row * ahead.row_step + column * ahead.column_step;
    // One request a cache line is enough.
    FL_UNROLL for (int lane = 0; lane < kLanes<T>; lane += 64 / sizeof(S)) {
      const auto next = address + lane * ahead.lane_step;
      __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
    }
  }

 private:
  FL_INLINE V at(const S* data, V fill) const {
    if constexpr (kPartial) return V::load(data, count, fill);
    return V::load(data);
  }
};

// Arrays with an element for each row are padded to a multiple of this.
constexpr Index kRowPadding = 64;

// The arithmetic that is done once a row takes this many rows at a time.
template <class T>
using RowGroup = Unrolled<T, 2>;

// The group of rows at `row`, from an array with an element for each row.
template <class T>
FL_INLINE Vec<RowGroup<T>> rows_at(const T* array, Index row) {
  return Vec<RowGroup<T>>::load(array + row);
}

struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;
  // A long sum moves to double after this many terms in each lane.
  static constexpr Index kRun = 16;
  template <class T>
  static FL_INLINE Vec<T> join(Vec<T> a, Vec<T> b) {
    return a + b;
  }
};

// Never -inf, so that a masked element minus the maximum is -inf and not NaN.
struct Max {
  template <class T>
  static constexpr T kIdentity = std::numeric_limits<T>::lowest();
  static constexpr Index kRun = std::numeric_limits<Index>::max() / 2;
  template <class T>
  static FL_INLINE Vec<T> join(Vec<T> a, Vec<T> b) {
    return max(a, b);
  }
};

template <int kOffset>
struct Alternate {
  static constexpr int at(int lane) { return 2 * lane + kOffset; }
};

// Lane i of the result joins the lanes of vectors[i]. Done for all rows at once, this takes
// three operations a row rather than eight.
template <class Op, class T>
FL_INLINE Vec<T> join_lanes(Vec<T>* vectors, int count) {
  using V = Vec<T>;
  constexpr int W = kLanes<T>;
  const auto halve = [](V a, V b) FL_ALWAYS {
    return Op::join(shuffle<Alternate<0>>(a, b), shuffle<Alternate<1>>(a, b));
  };
  if (count == W) {
    V level[W];
    FL_UNROLL for (int i = 0; i < W / 2; ++i) level[i] = halve(vectors[2 * i], vectors[2 * i + 1]);
    FL_UNROLL for (int i = 0; i < W / 2 - 1; ++i) level[W / 2 + i] =
        halve(level[2 * i], level[2 * i + 1]);
    return level[W - 2];
  }
  for (int width = W; width > 1; width /= 2, count = (count + 1) / 2) {
    for (int i = 0; i < count; i += 2)
      vectors[i / 2] = halve(vectors[i], vectors[std::min(i + 1, count - 1)]);
  }
  return vectors[0];
}

// A tile across the rows has room for a whole number of cells of this many registers.
constexpr int kCellRegisters = isa::kRegisterFile / 8;

// A body gets cells of several registers where they fit, so it is generic in its vector type.
template <class T, Lanes kWay, int kBigCell = kCellRegisters>
struct Sweep {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;
  using Big = Unrolled<T, kBigCell>;

  Index rows, columns;
  const T* live = nullptr;  // fold() may skip a row where this is 0
  Index band = columns;  // across the rows, so many columns go through all rows before the next do

  // Calls body(cell, per_row[cell's row]...) for every cell.
  template <class Body, class... Row>
  [[gnu::noinline]] void each(const Body body, const Row*... per_row) const {
    const Index height = rows, width = columns;
    const Index step = kAlong ? width : band;
    for (Index first = 0; first < width; first += step) {
      const Index end = std::min(width, first + step);
      for (Index r = 0; r < height; r += kAlong ? 1 : kLanes<Big>) {
        [&](auto... own) FL_ALWAYS {
          Index c = first;
          for (; c + kStep <= end; c += kStep) body(Cell<Big, kWay>{r, c}, own...);
          if constexpr (kAlong) {
            for (; c + W <= end; c += W) body(Cell<T, kWay>{r, c}, part_of(own, 0)...);
            if (c < end) body(Cell<T, kWay, true>{r, c, int(end - c)}, part_of(own, 0)...);
          }
        }(of_row(per_row, r)...);
      }
    }
  }

  // The same for a body that returns N terms. Joins each over its row into results[n][row].
  template <class Op, std::size_t N, class Body, class... Row>
  [[gnu::noinline]] void fold(const std::array<T*, N> results, const Body body,
                              const Row*... per_row) const {
    const Index height = rows, width = columns;
    if constexpr (kAlong) {
      const T* const wanted = live;
      for (Index r = 0; r < height; r += W) {
        V lanes[N][W];
        const int count = std::min<Index>(W, height - r);
        for (int i = 0; i < count; ++i) {
          auto terms = identity<Op, T, N>();
          if (!wanted || wanted[r + i] != 0)
            terms = fold_along<Op, N>(body, r + i, {0, width}, of_row(per_row, r + i)...);
          for_each_constant<N>([&](auto n) FL_ALWAYS { lanes[n][i] = terms[n]; });
        }
        FL_UNROLL for (std::size_t n = 0; n < N; ++n) join_lanes<Op>(lanes[n], count)
            .store(results[n] + r);
      }
    } else {
      alignas(64) double earlier[N][kMaxTileRows];  // of the bands so far
      const Index step = band;
      Index first = 0;
      do {
        const Index cells = std::min(step, width - first);
        for (Index r = 0; r < height; r += kLanes<Big>) {
          auto terms = fold_cells<Op, Big, N>(body, r, first, cells, of_row(per_row, r)...);
          for_each_constant<N>([&](auto n) FL_ALWAYS {
            if (step < width)
              terms[n] = join_band<Op>(terms[n], first == 0, results[n] + r, earlier[n] + r);
            terms[n].store(results[n] + r);
          });
        }
      } while ((first += step) < width);
    }
  }

  // A term for each lane, joined over some columns of one row.
  template <class Op, class Body>
  FL_INLINE V fold_part(Index row, Range some, const Body& body) const {
    const auto as_array = [&](auto cell) FL_ALWAYS { return std::array{body(cell)}; };
    return fold_along<Op, 1>(as_array, row, some)[0];
  }

 private:
  static constexpr int kStep = kAlong ? kLanes<Big> : 1;

  static FL_INLINE Vec<Big> of_row(const T* array, Index r) {
    return kAlong ? Vec<Big>(array[r]) : Vec<Big>::load(array + r);
  }

  template <class Op, class U, std::size_t N>
  static FL_INLINE std::array<Vec<U>, N> identity() {
    std::array<Vec<U>, N> terms;
    for_each_constant<N>([&](auto n) FL_ALWAYS { terms[n] = Op::template kIdentity<T>; });
    return terms;
  }

  // A band's terms with those before it, which are kept in double if they are sums.
  template <class Op>
  static FL_INLINE Vec<Big> join_band(Vec<Big> terms, bool is_first, const T* before,
                                      double* sums) {
    if constexpr (!std::is_same_v<Op, Sum>) {
      return is_first ? terms : Op::join(Vec<Big>::load(before), terms);
    } else {
      Wide<Big> total = widen(terms);
      if (!is_first) total += Wide<Big>::load(sums);
      total.store(sums);
      return narrow<Big>(total);
    }
  }

  // Joins terms into `sums`. Along a row, the registers of a term are joined first.
  template <class Op, class U, class Term, std::size_t N>
  static FL_INLINE void add(std::array<Vec<U>, N>& sums, std::array<Vec<Term>, N> terms) {
    for_each_constant<N>([&](auto n) FL_ALWAYS {
      if constexpr (std::is_same_v<U, Term>) {
        sums[n] = Op::join(sums[n], terms[n]);
      } else {
        V joined = part_of(terms[n], 0);
        for_each_constant<kRegisters<Term> - 1>(
            [&](auto i) FL_ALWAYS { joined = Op::join(joined, part_of(terms[n], i + 1)); });
        sums[n] = Op::join(sums[n], joined);
      }
    });
  }

  // Over so many big cells of row r, from this column on.
  template <class Op, class U, std::size_t N, class Body, class... Own>
  static FL_INLINE std::array<Vec<U>, N> fold_cells(const Body& body, Index r, Index first,
                                                    Index cells, Own... own) {
    alignas(64) double earlier[N][kLanes<U>];  // in memory, to leave the registers to the body
    for (Index i = 0;;) {
      auto sums = identity<Op, U, N>();
      const bool is_first = i == 0;
      for (const Index end = std::min(cells, i + Op::kRun); i < end; ++i) {
        add<Op>(sums, body(Cell<Big, kWay>{r, first + i * kStep}, own...));
      }
      if (!std::is_same_v<Op, Sum> || cells <= Op::kRun) return sums;
      asm(""
          :
          : "r"(earlier)
          : "memory");  // or else GCC loads and stores it around every short row
      for_each_constant<N>([&](auto n) FL_ALWAYS {
        Wide<U> total = widen(sums[n]);
        if (!is_first) total += Wide<U>::load(earlier[n]);
        total.store(earlier[n]);
        if (i >= cells) sums[n] = narrow<U>(total);
      });
      if (i >= cells) return sums;
    }
  }

  template <class Op, std::size_t N, class Body, class... Own>
  static FL_INLINE std::array<V, N> fold_along(const Body& body, Index r, Range some, Own... own) {
    const Index cells = static_cast<std::size_t>(some.count) / kStep, width = some.end();
    auto sums = fold_cells<Op, T, N>(body, r, some.first, cells, own...);
    Index c = some.first + cells * kStep;
    for (; c + W <= width; c += W) add<Op>(sums, body(Cell<T, kWay>{r, c}, part_of(own, 0)...));
    if (c < width)
      add<Op>(sums, body(Cell<T, kWay, true>{r, c, int(width - c)}, part_of(own, 0)...));
    return sums;
  }
};

}  // namespace fusedloss
