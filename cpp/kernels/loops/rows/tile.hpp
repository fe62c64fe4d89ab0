// Brings a window of rows into cache as plain planes of T, and takes the results back.
#pragma once

#include "kernels/loops/rows/sweep.hpp"
#include "kernels/memory/scratch.hpp"

namespace fusedloss {

template <class T, Lanes kWay>
class Tile {
 public:
  static constexpr int kMaxPlanes = 3, W = kLanes<T>;
  static constexpr bool kAlong = kWay == Lanes::kAlong;

  Window window;
  Plane<T> outputs[kMaxPlanes], target, grads[kMaxPlanes], curvatures[kMaxPlanes];
  Ahead next_input{reinterpret_cast<std::uintptr_t>(this)}, next_grad = next_input;

  // An odd number of vectors to a line keeps the lines from sharing cache sets.
  Tile(const Job& job, Scratch& scratch, Index rows, Index columns)
      : job_(job),
        scratch_(scratch),
        pitch_(kAlong ? round_up(columns, W) : round_up(rows, kCellRegisters * W) + W),
        size_(pitch_ * (kAlong ? rows : columns)),
        rows_(round_up(rows, kRowPadding)) {}

  // With `reuse`, a gradient may share memory with the tile's copy of its output.
  [[gnu::noinline]] void load(const Window& part, bool with_results, bool reuse) {
    window = part;
    for (int p = 0; p < job_.output_count; ++p) {
      outputs[p] = input(job_.outputs[p], kOutputs + p);
      if (!with_results) continue;
      grads[p] = result(job_.grads[p], (reuse ? kOutputs : kGrads) + p);
      curvatures[p] = result(job_.curvatures[p], kCurvatures + p);
    }
    if (has_target_rows()) target = input(job_.target, kTarget);
    // A small job is in cache already, and fetching ahead would take lines from another thread.
    if (job_.samples * job_.columns * sizeof(T) < 1 << 20) return;
    next_input = ahead(job_.outputs[0]);
    next_grad = has_target_rows() ? ahead(job_.target) : next_input;
    if (with_results && job_.grads[0].data) next_grad = ahead(job_.grads[0]);
  }

  [[gnu::noinline]] void store() const {
    for (int p = 0; p < job_.output_count; ++p) {
      put(job_.grads[p], grads[p]);
      put(job_.curvatures[p], curvatures[p]);
    }
  }

  // Whether the gradient's plane is the caller's own array.
  bool has_grad_in_place() const { return grads[0].data && in_place(job_.grads[0]).data; }

  // Whether short rows of the gradient end in partial vectors. Reading one back stalls on the
  // overlapping store of its neighbour.
  bool ragged() const {
    return kAlong && grads[0].data && grads[0].pitch % W != 0 && window.columns < 16 * W;
  }

  // Planes and one array of rows for a loss's own use.
  Plane<T> work(int number) { return own(kWork + number); }
  T* row_work() { return row_work_ ? row_work_ : row_work_ = scratch_.take<T>(rows_); }

  Sweep<T, kWay> sweep(const T* live = nullptr) const {
    return {window.rows, window.columns, live, goes_in_bands() ? kBand : window.columns};
  }

 private:
  enum { kOutputs = 0, kGrads = 3, kCurvatures = 6, kTarget = 9, kWork = 10, kPlanes = 14 };

  // Many columns that lie a multiple of 1,024 bytes apart evict each other from the cache, unless
  // they are taken a few at a time.
  static constexpr Index kBand = 8;
  bool is_crowded(Index pitch) const {
    return !kAlong && pitch % 1024 == 0 && window.columns > kBand &&
           pitch * window.columns > 1 << 17;
  }
  bool goes_in_bands() const {
    return is_crowded(job_.outputs[0].column_stride) && window.rows <= kMaxTileRows;
  }

  bool has_target_rows() const { return job_.target.data && job_.target.has_rows; }

  Plane<T> own(int slot) {
    if (!planes_[slot]) planes_[slot] = scratch_.take<T>(size_);
    return {planes_[slot], pitch_};
  }

  char* corner(const View& view) const {
    return view.data + offset_of(job_.shape, view, window.first) +
           window.column * view.column_stride;
  }

  // The window where it lies, if it is a plain plane there.
  Plane<T> in_place(const View& view) const {
    const Index row_step = step_of(job_.shape, view);
    const Index step = kAlong ? view.column_stride : row_step,
                pitch = kAlong ? row_step : view.column_stride;
    const bool fits = kAlong || (window.rows % (kCellRegisters * W) == 0 &&
                                 (!is_crowded(pitch) || goes_in_bands()));
    if (step != sizeof(T) || !fits || !evenly_spaced(job_.shape, view, window.first, window.rows))
      return {};
    if (!is_native<T>(view, corner(view), pitch)) return {};
    return {reinterpret_cast<T*>(corner(view)), pitch / Index{sizeof(T)}};
  }

  Plane<T> input(const View& view, int slot) {
    if (const Plane<T> plane = in_place(view); plane.data) return plane;
    read_window(job_.shape, view, window, kWay, own(slot).data, pitch_);
    return own(slot);
  }

  Plane<T> result(const View& view, int slot) {
    if (!view.data) return {};
    const Plane<T> plane = in_place(view);
    return plane.data ? plane : own(slot);
  }

  void put(const View& view, Plane<T> plane) const {
    if (!view.data || in_place(view).data) return;
    write_window(job_.shape, view, window, kWay, plane.data, pitch_);
  }

  // The next tile is the next columns of these rows, or else the next rows.
  Ahead ahead(const View& view) const {
    const Index row_step = step_of(job_.shape, view), column_step = view.column_stride;
    const Index jump =
        window.columns < job_.columns ? window.columns * column_step : window.rows * row_step;
    // Rows that will be transposed are fetched in memory order, a cell's worth for each cell.
    const bool transposed = !kAlong && std::abs(column_step) < std::abs(row_step);
    return {reinterpret_cast<std::uintptr_t>(corner(view)) + jump, row_step,
            transposed ? column_step * kCellRegisters * W : column_step,
            transposed || kAlong ? column_step : row_step};
  }

  const Job& job_;
  Scratch& scratch_;
  Index pitch_, size_, rows_;
  T* planes_[kPlanes] = {};
  T* row_work_ = nullptr;
};

}  // namespace fusedloss
