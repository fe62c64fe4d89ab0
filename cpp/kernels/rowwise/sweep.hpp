// The loops over a tile of rows. A loop's body is written once, for a Cell, and runs with the
// lanes of a vector either along one row or across as many rows as there are lanes.
#pragma once

#include <array>

#include "kernels/samples.hpp"

namespace fusedloss {

template <class T>
struct Plane {
  T* data = nullptr;
  Index pitch = 0;
};

// Where the next tile's counterpart of a cell is in memory, as steps in bytes.
struct Ahead {
  std::uintptr_t address = 0;
  Index row_step = 0, column_step = 0;
};

// Across the rows, a tile has at most this many columns.
constexpr Index kMaxColumnsAcross = 1024;

// One vector's worth of a tile. In a partial cell only the first `count` lanes are in the row.
template <class T, Lanes kWay, bool kPartial = false>
struct Cell {
  using V = Vec<T>;
  Index row, column;
  int count = 0;

  FL_INLINE T* in(Plane<T> plane) const {
    return plane.data +
           (kWay == Lanes::kAlong ? row * plane.pitch + column : column * plane.pitch + row);
  }
  FL_INLINE V load(Plane<T> plane, V fill = 0) const {
    return kPartial ? V::load(in(plane), count, fill) : V::load(in(plane));
  }
  FL_INLINE void store(Plane<T> plane, V x) const {
    kPartial ? x.store(in(plane), count) : x.store(in(plane));
  }
  // This cell's share of an array with an element for each column.
  FL_INLINE V of_column(const T* array) const {
    if constexpr (kWay == Lanes::kAcross) return array[column];
    return kPartial ? V::load(array + column, count, 0) : V::load(array + column);
  }
  FL_INLINE V column_number() const {
    static constexpr auto kNumbers = [] {
      std::array<T, kMaxColumnsAcross> numbers{};
      for (Index i = 0; i < kMaxColumnsAcross; ++i) numbers[i] = i;
      return numbers;
    }();
    return of_column(kNumbers.data());
  }
  FL_INLINE void prefetch(Ahead ahead) const {
    const auto address = ahead.address + row * ahead.row_step + column * ahead.column_step;
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  }
};

struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;
  // A long sum moves to double after this many terms in each lane.
  static constexpr Index kRun = 32;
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

template <class T, Lanes kWay>
struct Sweep {
  using V = Vec<T>;
  static constexpr int W = kLanes<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;

  Index rows, columns;
  const T* live = nullptr;  // fold() may skip a row where this is 0

  // Calls body(cell, per_row[cell's row]...) for every cell.
  template <class Body, class... Row>
  [[gnu::noinline]] void each(const Body body, const Row*... per_row) const {
    const Index height = rows, width = columns;
    for (Index r = 0; r < height; r += kAlong ? 1 : W) {
      [&](auto... own) FL_ALWAYS {
        Index c = 0;
        for (; c + kStep <= width; c += kStep) body(Cell<T, kWay>{r, c}, own...);
        if (kAlong && c < width) body(Cell<T, kWay, true>{r, c, int(width - c)}, own...);
      }(of_row(per_row, r)...);
    }
  }

  // The same for a body that returns N terms. Joins each over its row into results[n][row].
  template <class Op, std::size_t N, class Body, class... Row>
  [[gnu::noinline]] void fold(const std::array<T*, N> results, const Body body,
                              const Row*... per_row) const {
    const Index height = rows, width = columns;
    const T* const wanted = live;
    for (Index r = 0; r < height; r += W) {
      if constexpr (kAlong) {
        V lanes[N][W];
        const int count = std::min<Index>(W, height - r);
        for (int i = 0; i < count; ++i) {
          auto terms = identity<Op, N>();
          if (!wanted || wanted[r + i] != 0) {
            terms = fold_row<Op, N>(body, r + i, width, of_row(per_row, r + i)...);
          }
          FL_UNROLL for (std::size_t n = 0; n < N; ++n) lanes[n][i] = terms[n];
        }
        FL_UNROLL for (std::size_t n = 0; n < N; ++n) join_lanes<Op>(lanes[n], count)
            .store(results[n] + r);
      } else {
        const auto terms = fold_row<Op, N>(body, r, width, of_row(per_row, r)...);
        FL_UNROLL for (std::size_t n = 0; n < N; ++n) terms[n].store(results[n] + r);
      }
    }
  }

 private:
  static constexpr int kStep = kAlong ? W : 1;

  static FL_INLINE V of_row(const T* array, Index r) {
    return kAlong ? V(array[r]) : V::load(array + r);
  }

  template <class Op, std::size_t N>
  static FL_INLINE std::array<V, N> identity() {
    std::array<V, N> terms;
    FL_UNROLL for (V& term : terms) term = Op::template kIdentity<T>;
    return terms;
  }

  template <class Op, std::size_t N>
  static FL_INLINE std::array<V, N> join(std::array<V, N> a, const std::array<V, N>& b) {
    FL_UNROLL for (std::size_t n = 0; n < N; ++n) a[n] = Op::join(a[n], b[n]);
    return a;
  }

  template <class Op, std::size_t N, class Body, class... Own>
  static FL_INLINE std::array<V, N> fold_row(const Body& body, Index r, Index width, Own... own) {
    const auto at = [&](Index i) FL_ALWAYS -> std::array<V, N> {
      return body(Cell<T, kWay>{r, i * kStep}, own...);
    };
    const auto add_pairs = [&](std::array<V, N> terms, Index i, Index end) FL_ALWAYS {
      for (; i + 2 <= end; i += 2) terms = join<Op>(terms, join<Op>(at(i), at(i + 1)));
      return terms;
    };
    const Index cells = width / kStep;
    auto terms = identity<Op, N>();
    if (!std::is_same_v<Op, Sum> || cells <= Op::kRun) {
      terms = add_pairs(terms, 0, cells);
    } else {
      Wide<T> sums[N];
      for (Index i = 0; i < cells; i += Op::kRun) {
        const auto run = add_pairs(terms, i, std::min(cells, i + Op::kRun));
        FL_UNROLL for (std::size_t n = 0; n < N; ++n) sums[n] += run[n];
      }
      FL_UNROLL for (std::size_t n = 0; n < N; ++n) terms[n] = sums[n].narrow();
    }
    if (cells & 1) terms = join<Op>(terms, at(cells - 1));
    if (const int left = width - cells * kStep; kAlong && left > 0) {
      terms = join<Op>(terms, body(Cell<T, kWay, true>{r, cells * kStep, left}, own...));
    }
    return terms;
  }

  template <int kOffset>
  struct Alternate {
    static constexpr int at(int lane) { return 2 * lane + kOffset; }
  };

  // Lane i of the result joins the lanes of vectors[i]. Done for all rows at once, this takes
  // three operations a row rather than eight.
  template <class Op>
  static FL_INLINE V join_lanes(V* vectors, int count) {
    const auto halve = [](V a, V b) FL_ALWAYS {
      return Op::join(shuffle<Alternate<0>>(a, b), shuffle<Alternate<1>>(a, b));
    };
    if (count == W) {
      V level[W];
      FL_UNROLL for (int i = 0; i < W / 2; ++i) level[i] =
          halve(vectors[2 * i], vectors[2 * i + 1]);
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
};

}  // namespace fusedloss
