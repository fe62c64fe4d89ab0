// Finds a run of consecutive samples in a view, and moves it to and from a block.
#pragma once

#include <algorithm>

#include "kernels/memory/convert.hpp"

namespace fusedloss {

inline Index step_of(const Shape& shape, const View& view) { return view.strides[shape.axes - 1]; }

inline Index offset_of(const Shape& shape, const View& view, Index sample) {
  if (view.flat) return sample * step_of(shape, view);
  Index offset = 0;
  for (int axis = shape.axes - 1; axis > 0; sample /= shape.extent[axis--]) {
    offset += sample % shape.extent[axis] * view.strides[axis];
  }
  return offset + sample * view.strides[0];
}

// Whether the innermost stride steps through all the samples.
inline bool is_flat(const Shape& shape, const View& view) {
  for (int axis = 1; axis < shape.axes; ++axis) {
    if (view.strides[axis - 1] != view.strides[axis] * shape.extent[axis]) return false;
  }
  return true;
}

// Covers the samples with as few grids as the two innermost axes allow, and calls
// use(grid, samples before it) for each.
template <class Use>
FL_INLINE void for_each_grid(const Shape& shape, const View& view, Index first, Index count,
                             const Use& use) {
  const int last = shape.axes - 1;
  const Index step = view.strides[last], inner = shape.extent[last];
  if (view.flat) return use(Grid{view, view.data + first * step, 1, 0, count, step}, 0);
  for (Index done = 0; done < count;) {
    const Index at = first + done, left = count - done, outer = shape.extent[last - 1];
    const Index length = std::min(left, inner - at % inner);
    const Index lines = length < inner ? 1 : std::min(left / inner, outer - at / inner % outer);
    char* data = view.data + offset_of(shape, view, at);
    use(Grid{view, data, lines, view.strides[last - 1], length, step}, done);
    done += lines * length;
  }
}

// Whether one stride steps through these samples.
inline bool evenly_spaced(const Shape& shape, const View& view, Index first, Index count) {
  const Index inner = shape.extent[shape.axes - 1];
  return view.flat || first % inner + count <= inner;
}

// The samples where they lie, if they are a plain array of T there, else null.
template <class T>
FL_INLINE T* in_place(const Shape& shape, const View& view, Index first, Index count) {
  if (step_of(shape, view) != sizeof(T) || !evenly_spaced(shape, view, first, count))
    return nullptr;
  char* data = view.data + offset_of(shape, view, first);
  return is_native<T>(view, data) ? reinterpret_cast<T*>(data) : nullptr;
}

template <class T>
void read_samples(const Shape& shape, const View& view, Index first, Index count, T* block) {
  for_each_grid(shape, view, first, count,
                [&](const Grid& grid, Index done) { read(grid, block + done, grid.length); });
}

template <class T>
void write_samples(const Shape& shape, const View& view, Index first, Index count, const T* block) {
  for_each_grid(shape, view, first, count,
                [&](const Grid& grid, Index done) { write(grid, block + done, grid.length); });
}

// The samples where they lie, if they are plain there, and otherwise read into `buffer`.
template <class T>
const T* in_place_or_read(const Shape& shape, const View& view, Index first, Index count,
                          T* buffer) {
  if (const T* data = in_place<T>(shape, view, first, count)) return data;
  read_samples(shape, view, first, count, buffer);
  return buffer;
}

// Part of a set of rows: which samples, and which of their columns.
struct Window {
  Index first, rows;
  Index column, columns;
};

// How a block holds a window: element (row, column) is at row * pitch + column if the lanes of a
// vector run along a row, and at column * pitch + row if they run across the rows.
enum class Lanes { kAlong, kAcross };

// Calls use(grid, offset in the block) for each evenly spaced run of the window's rows.
template <class Use>
FL_INLINE void for_each_run(const Shape& shape, const View& view, const Window& window, Lanes lanes,
                            Index pitch, const Use& use) {
  for_each_grid(shape, view, window.first, window.rows, [&](const Grid& runs, Index done) {
    const Index stride = view.column_stride;
    for (Index i = 0; i < runs.lines; ++i, done += runs.length) {
      char* data = runs.data + i * runs.line_stride + window.column * stride;
      if (lanes == Lanes::kAlong) {
        use(Grid{view, data, runs.length, runs.step, window.columns, stride}, done * pitch);
      } else {
        use(Grid{view, data, window.columns, stride, runs.length, runs.step}, done);
      }
    }
  });
}

template <class T>
void read_window(const Shape& shape, const View& view, const Window& window, Lanes lanes, T* block,
                 Index pitch) {
  for_each_run(shape, view, window, lanes, pitch,
               [&](const Grid& grid, Index offset) { read(grid, block + offset, pitch); });
}

// Column c goes to block + c * pitch. A view with one column need have no core axis.
template <class T>
void read_columns(const Shape& shape, const View& view, Range samples, int columns, T* block,
                  Index pitch) {
  if (columns == 1) return read_samples(shape, view, samples.first, samples.count, block);
  read_window(shape, view, {samples.first, samples.count, 0, columns}, Lanes::kAcross, block,
              pitch);
}

template <class T>
void write_window(const Shape& shape, const View& view, const Window& window, Lanes lanes,
                  const T* block, Index pitch) {
  for_each_run(shape, view, window, lanes, pitch,
               [&](const Grid& grid, Index offset) { write(grid, block + offset, pitch); });
}

}  // namespace fusedloss
