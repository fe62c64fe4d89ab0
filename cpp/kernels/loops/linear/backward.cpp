#include "kernels/loops/linear/backward.hpp"

#include <optional>

#include "kernels/loops/linear/split_gradient.hpp"

namespace fusedloss {
namespace {

// Lays the columns of a matrix in panels. read_rows(rows, columns, to, pitch) copies a piece of it.
// The pieces are flat, so that memory is read nearly in order.
template <class T, class ReadRows>
Factor<T> columns_in_panels(T* memory, Index rows, Index columns, const ReadRows& read_rows) {
  constexpr Index kRun = 16;
  const Factor<T> panels = Factor<T>::in_panels(memory, columns, rows);
  if (columns % kLanes<T>)
    std::fill_n(panels.panel(columns / kPanel<T> * kPanel<T>).data, panels.panel_step, 0);
  for (Index r = 0; r < rows; r += kRun) {
    for (Index c = 0; c < columns; c += kPanel<T>) {
      read_rows(piece(r, kRun, rows), piece(c, kPanel<T>, columns), panels.at(c, r), kPanel<T>);
    }
  }
  return panels;
}

template <class T>
LogitTile<T> some_classes(const LogitTile<T>& all, Range classes) {
  const bool is_across = all.way == Lanes::kAcross;
  return {classes, all.way,
          is_across ? all.matrix.some_rows(classes) : all.matrix.some_columns(classes)};
}

template <class T>
void add_bias_grad(const LogitTile<T>& tile, double* sums) {
  if (tile.way == Lanes::kAlong) return add_rows(tile.matrix, sums);
  for (Index k = 0; k < tile.classes.count; ++k) {
    sums[k] += sum_in_double(tile.matrix.row(k), tile.matrix.columns);
  }
}

}  // namespace

template <class T>
Backward<T>::Backward(const Job& job, const Schedule& schedule, const LinearSizes<T>& sizes,
                      LayerGrad<T> grad, Scratch& scratch)
    : layer_(Layer::of_outputs(job)),
      schedule_(schedule),
      parts_(sizes.backward),
      grad_(grad),
      by_hidden_(job.grads[kHidden].data),
      pitch_(round_up(layer_.depth, 16) | 16),
      hidden_grads_(scratch.take<T>(by_hidden_ ? parts_.count * sizes.block_rows * pitch_ : 0)) {}

template <class T>
Matrix<T> Backward<T>::hidden_grad(Index part, Index rows) const {
  if (!by_hidden_) return {};
  return {hidden_grads_ + part * rows * pitch_, rows, layer_.depth, pitch_};
}

template <class T>
Matrix<T> Backward<T>::run(const LogitTile<T>& by_logits, Matrix<T> hidden, Leeway leeway) {
  const Index rows = hidden.rows, depth = layer_.depth;
  Scratch scratch(schedule_.shelf());
  Factor<T> hidden_panels = {};
  if (grad_.has_weight()) {
    const auto copy = [&](Range some, Range columns, T* to, Index pitch) {
      for (Index r = 0; r < some.count; ++r) {
        std::copy_n(hidden.row(some.first + r) + columns.first, columns.count, to + r * pitch);
      }
    };
    T* const memory = scratch.take<T>(Factor<T>::panels_size(depth, rows));
    hidden_panels = columns_in_panels(memory, rows, depth, copy);
  }
  constexpr bool kMaySplit = kMayHaveIntegerDots && kIsFloat<T>;
  std::optional<SplitGradient<T>> split;
  if constexpr (kMaySplit) {
    if (leeway.tolerances) split.emplace(layer_, hidden, leeway, scratch);
  }

  const auto run_part = [&](Index number, const Schedule& own) {
    Scratch own_scratch(own.shelf());
    const Matrix<T> by_hidden = hidden_grad(number, rows);
    std::fill_n(by_hidden.data, by_hidden.rows * pitch_, 0);
    const auto add_exactly = [&](const LogitTile<T>& tile, Matrix<T> by_weight) {
      const Range classes = tile.classes;
      const Upcoming weights = layer_.weights_after({classes.first - classes.count, classes.count});
      if (by_weight.data)
        add_product(by_weight, tile.by_class(), hidden_panels, by_hidden_ ? weights : Upcoming());
      if (!by_hidden_) return;
      const auto read_weights = [&](Range some, Range columns, T* to, Index pitch) {
        read(grid_of(layer_.weight, {classes.first + some.first, some.count}, columns), to, pitch);
      };
      Scratch tile_scratch(own.shelf());
      T* const memory = tile_scratch.take<T>(Factor<T>::panels_size(depth, parts_.tile_width));
      add_product(by_hidden, tile.by_row(),
                  columns_in_panels(memory, classes.count, depth, read_weights),
                  by_weight.data ? Upcoming() : layer_.weights_after(classes));
    };
    T* const own_weight = own_scratch.take<T>(grad_.weight_result ? parts_.tile_width * depth : 0);
    parts_.each_tile(number, own, [&](Range classes) {
      const LogitTile<T> tile = some_classes(by_logits, classes);
      if (is_first_) grad_.clear(classes, depth);
      if (grad_.bias) add_bias_grad(tile, grad_.bias + classes.first);
      Matrix<T> by_weight = {};
      if (grad_.weight)
        by_weight = {grad_.weight + classes.first * depth, classes.count, depth, depth};
      if (grad_.weight_result) {
        by_weight = {own_weight, classes.count, depth, depth};
        std::fill_n(own_weight, classes.count * depth, 0);
      }
      bool is_added = false;
      if constexpr (kMaySplit)
        is_added = split && split->add(tile, by_weight, by_hidden, own.shelf());
      if (!is_added) add_exactly(tile, by_weight);
      if (grad_.weight_result)
        write(grid_of(*grad_.weight_result, classes, {0, depth}), own_weight, depth);
      grad_.end_block(classes, depth);
    });
  };
  schedule_.each(parts_.count, 2 * product_cost(rows, parts_.classes, depth), run_part,
                 parts_.most_threads);
  is_first_ = false;
  if (by_hidden_) add_up_parts(rows);
  return hidden_grad(0, rows);
}

// In order, into the first.
template <class T>
void Backward<T>::add_up_parts(Index rows) const {
  constexpr Index kRowsToATask = 16;
  const Index size = rows * pitch_;
  const auto add_up = [&](Index task, const Schedule&) {
    const Range some = piece(task * kRowsToATask, kRowsToATask, rows);
    T* const sum = hidden_grads_ + some.first * pitch_;
    add_rows(Matrix<T>{sum + size, parts_.count - 1, some.count * pitch_, size}, sum);
  };
  schedule_.each(ceil_div(rows, kRowsToATask), 0.1 * (parts_.count - 1) * size, add_up);
}

template class Backward<float>;
template class Backward<double>;

}  // namespace fusedloss
