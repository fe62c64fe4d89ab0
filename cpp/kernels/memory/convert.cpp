#include "kernels/memory/convert.hpp"

#include "kernels/memory/elements.hpp"
#include "kernels/memory/transpose.hpp"

namespace fusedloss {
namespace {

template <class T>
FL_INLINE void copy_line(const T* from, Index length, T* to) {
  Index j = 0;
  for (; j + kLanes<T> <= length; j += kLanes<T>) Vec<T>::load(from + j).store(to + j);
  if (j < length) Vec<T>::load(from + j, length - j, 0).store(to + j, length - j);
}

template <class T>
FL_INLINE void fill_line(Vec<T> x, Index length, T* to) {
  Index j = 0;
  for (; j + kLanes<T> <= length; j += kLanes<T>) x.store(to + j);
  if (j < length) x.store(to + j, length - j);
}

// Before AVX-512 only 32-bit integers convert quickly, and labels and counts nearly always fit
// them.
template <class T>
FL_INLINE bool decode_as_int32(const char* __restrict from, Index length, T* __restrict to) {
  std::uint64_t seen = 0;
  for (Index j = 0; j < length; ++j) {
    const auto x = fetch<std::uint64_t>(from + j * sizeof(std::uint64_t));
    seen |= x + (std::uint64_t{1} << 31);
    to[j] = static_cast<std::int32_t>(x);
  }
  return seen >> 32 == 0;
}

template <class S, class T>
FL_INLINE void decode_line(const char* __restrict from, Index length, T* __restrict to) {
  if constexpr (std::is_same_v<S, std::int64_t> && kLanes<double> < 8) {
    if (decode_as_int32(from, length, to)) return;
  }
  Index j = 0;
  if constexpr (std::is_same_v<S, Float16> && kIsFloat<T>) {
    for (; j + kLanes<T> <= length; j += kLanes<T>)
      Vec<T>(isa::load_half(from + 2 * j)).store(to + j);
  }
  for (; j < length; ++j) to[j] = decode<T>(fetch<S>(from + j * sizeof(S)));
}

template <class S, class T>
void read_as(const Grid grid, T* block, Index pitch) {
  const auto each_line = [&](auto line) FL_ALWAYS {
    for (Index i = 0; i < grid.lines; ++i)
      line(grid.data + i * grid.line_stride, block + i * pitch);
  };
  const auto each_element = [&](auto get, Index step) FL_ALWAYS {
    each_line([&](const char* __restrict from, T* __restrict to) FL_ALWAYS {
      for (Index j = 0; j < grid.length; ++j) to[j] = decode<T>(get(from + j * step));
    });
  };
  const auto plain = [](const char* from) FL_ALWAYS { return fetch<S>(from); };
  if (grid.view.swapped) {
    each_element([](const char* from) FL_ALWAYS { return fetch<S, true>(from); }, grid.step);
  } else if (grid.step == 0) {
    each_line([&](const char* from, T* to)
                  FL_ALWAYS { fill_line<T>(decode<T>(fetch<S>(from)), grid.length, to); });
  } else if (std::is_same_v<S, T> && grid.step == 2 * sizeof(S)) {  // one column of a pair
    each_element(plain, 2 * sizeof(S));
  } else if (grid.step != sizeof(S)) {
    each_element(plain, grid.step);
  } else if (std::is_same_v<S, T> && is_native<T>(grid.view, grid.data, grid.line_stride)) {
    each_line([&](const char* from, T* to)
                  FL_ALWAYS { copy_line(reinterpret_cast<const T*>(from), grid.length, to); });
  } else {
    each_line([&](const char* from, T* to) FL_ALWAYS { decode_line<S>(from, grid.length, to); });
  }
}

template <class S, class T>
void write_as(const Grid grid, const T* block, Index pitch) {
  for (Index i = 0; i < grid.lines; ++i) {
    char* __restrict to = grid.data + i * grid.line_stride;
    const T* __restrict from = block + i * pitch;
    if (grid.view.swapped) {
      for (Index j = 0; j < grid.length; ++j) deposit<true>(to + j * grid.step, encode<S>(from[j]));
    } else if (grid.step != sizeof(S)) {
      for (Index j = 0; j < grid.length; ++j) deposit(to + j * grid.step, encode<S>(from[j]));
    } else if (std::is_same_v<S, T> && is_native<T>(grid.view, to)) {
      copy_line(from, grid.length, reinterpret_cast<T*>(to));
    } else {
      for (Index j = 0; j < grid.length; ++j) deposit(to + j * sizeof(S), encode<S>(from[j]));
    }
  }
}

// Whether memory runs across the lines rather than along them.
bool crosswise(const Grid& grid) {
  const int size = grid.view.item_size;
  return grid.lines > 1 && grid.line_stride == size && grid.step != size && grid.step != 0;
}

Grid turned(const Grid& grid) {
  return {grid.view, grid.data, grid.length, grid.step, grid.lines, grid.line_stride};
}

// The grid as one line, if both it and the block have no gaps.
Grid joined(const Grid& grid, Index pitch) {
  if (pitch != grid.length || grid.line_stride != grid.length * grid.step) return grid;
  return {grid.view, grid.data, 1, 0, grid.lines * grid.length, grid.step};
}

// A crosswise grid that is not plain is converted and transposed in pieces of this many elements.
constexpr Index kPiece = 4096;

// Calls use(piece, its offset in a block of this pitch) for pieces that cover the grid.
template <class Use>
void for_each_piece(const Grid& grid, Index pitch, const Use& use) {
  const Index length = std::min(grid.length, std::max<Index>(64, kPiece / grid.lines / 16 * 16));
  const Index lines =
      std::min(grid.lines, length <= 64 ? kPiece / round_up(length, 16) : grid.lines);
  for (Index j = 0; j < grid.length; j += length) {
    for (Index i = 0; i < grid.lines; i += lines) {
      const Grid piece = part_of(grid, {i, std::min(lines, grid.lines - i)},
                                 {j, std::min(length, grid.length - j)});
      use(piece, i * pitch + j);
    }
  }
}

}  // namespace

template <class T>
void read(const Grid& grid, T* block, Index pitch) {
  if (grid.length == 0) return;  // NumPy gives an empty array strides of 0, like a broadcast one
  if (!crosswise(grid)) {
    with_type(grid.view.type, [&]<class S>(S) { read_as<S>(joined(grid, pitch), block, pitch); });
  } else if (is_native<T>(grid.view, grid.data, grid.step)) {
    transpose(reinterpret_cast<const T*>(grid.data), grid.step / Index{sizeof(T)}, grid.length,
              grid.lines, block, pitch);
  } else {
    for_each_piece(grid, pitch, [&](const Grid& piece, Index offset) {
      alignas(64) T stored[kPiece];
      read(turned(piece), stored, piece.lines);
      transpose(stored, piece.lines, piece.length, piece.lines, block + offset, pitch);
    });
  }
}

template <class T>
void write(const Grid& grid, const T* block, Index pitch) {
  if (grid.length == 0) return;
  if (!crosswise(grid)) {
    with_float_type(grid.view.type,
                    [&]<class S>(S) { write_as<S>(joined(grid, pitch), block, pitch); });
  } else if (is_native<T>(grid.view, grid.data, grid.step)) {
    transpose(block, pitch, grid.lines, grid.length, reinterpret_cast<T*>(grid.data),
              grid.step / Index{sizeof(T)});
  } else {
    for_each_piece(grid, pitch, [&](const Grid& piece, Index offset) {
      alignas(64) T stored[kPiece];
      transpose(block + offset, pitch, piece.lines, piece.length, stored, piece.lines);
      write(turned(piece), stored, piece.lines);
    });
  }
}

template void read(const Grid&, float*, Index);
template void read(const Grid&, double*, Index);
template void write(const Grid&, const float*, Index);
template void write(const Grid&, const double*, Index);

}  // namespace fusedloss
