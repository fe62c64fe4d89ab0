// How a linear job is cut up, so that its memory has a limit whatever the rows and the threads.
// Only `most_threads` is about threads, and no result depends on it.
#pragma once

#include <bit>

#include "kernels/loops/linear/layer.hpp"
#include "kernels/loops/rows/parts.hpp"

namespace fusedloss {

// The classes, shared out between tasks that take them a tile at a time.
struct ClassParts {
  Index classes, tile_width, part_width, count;
  Index most_threads;

  Range part(Index number) const { return piece(number * part_width, part_width, classes); }

  // Calls use(classes) for each tile of a part.
  template <class Use>
  void each_tile(Index number, const Schedule& schedule, const Use& use) const {
    const Range all = part(number);
    for (Index first = all.first; first < all.end(); first += tile_width) {
      use(piece(first, tile_width, all.end()));
      schedule.check_interrupt();
    }
  }
};

// Rough nanoseconds of one matrix product.
inline double product_cost(Index rows, Index classes, Index depth) {
  return 0.012 * (rows + 8) * classes * (depth + 10);
}

template <class T>
struct LinearSizes {
  // A few rows cannot fill the lanes, which then run along the classes.
  Lanes way;
  // A small layer has too few classes to share out. Its tasks take ranges of rows instead, each
  // with a gradient of its own.
  Index ranges;
  Index range_rows;
  Index block_rows;  // that go through the layer together
  ClassParts forward, backward;
  bool sums_in_double;  // the weight's gradient
  Index most_threads;   // for the ranges

  // Of a matrix of logits. An odd number of vectors keeps its rows from sharing cache sets.
  Index pitch_for(Index classes) const {
    return way == Lanes::kAlong ? round_up(classes, 32) + 16
                                : round_up(block_rows, kCellRegisters * kLanes<T>) + kLanes<T>;
  }
  Index size_for(Index classes) const {
    return pitch_for(classes) * (way == Lanes::kAlong ? block_rows : classes);
  }

  explicit LinearSizes(const Job& job) {
    constexpr Index kMiB = 1 << 20, kItem = sizeof(T), kUnit = kCellRegisters * kLanes<T>;
    const bool differentiates = job.want >= Want::kGrad;
    const Index layers = has_target_layer(job) ? 2 : 1;
    const Index depth = job.columns + (layers == 2 ? job.target_columns : 0) + 1;
    const Index row_bytes = depth * kItem, layer_bytes = job.classes * row_bytes;
    way = 2 * job.samples <= kLanes<T> ? Lanes::kAlong : Lanes::kAcross;
    ranges = std::min({job.samples / 256, 16 * kMiB / layer_bytes, Index{32}}) / 2 * 2;
    if (job.classes > 4096 || ranges < 2) ranges = 1;
    range_rows = ceil_div(job.samples, ranges);
    ranges = ceil_div(job.samples, range_rows);

    // Reading the weight is little beside the products of about 256 rows. The gradient keeps a
    // block's logits.
    Index most = std::min<Index>(ranges > 1 ? 256 : 512, 8 * kMiB / row_bytes);
    const Index logit_row_bytes = layers * job.classes * kItem;
    if (differentiates) most = std::min(most, (ranges > 1 ? 4 : 136) * kMiB / logit_row_bytes);
    most = std::max(most / kUnit * kUnit, kUnit);
    const Index blocks = ceil_div(range_rows, most);
    block_rows = round_up(ceil_div(range_rows, blocks), way == Lanes::kAlong ? 1 : kLanes<T>);
    const Index block_bytes = block_rows * row_bytes;
    const Index logit_bytes = differentiates ? layers * size_for(job.classes) * kItem : 0;
    sums_in_double =
        kIsFloat<T> && blocks * ranges > 16 && 3 * ranges * layer_bytes + logit_bytes <= 144 * kMiB;

    // A wider layer needs more for each thread, and may take more.
    const Index budget = std::max<Index>(21 * kMiB, 21 * kMiB / 768 * job.columns);
    const auto share = [&](Index tile_width, Index wanted, Index bytes_each) {
      const Index width = round_up(ceil_div(job.classes, ranges > 1 ? 1 : wanted), 48);
      return ClassParts{.classes = job.classes,
                        .tile_width = std::min(tile_width, job.classes),
                        .part_width = width,
                        .count = ceil_div(job.classes, width),
                        .most_threads = std::max<Index>(budget / bytes_each, 2)};
    };
    // A thread has a tile of logits with a loss's own planes, and a tile of the weight. To screen,
    // it also has both factors in integers.
    const Index width = way == Lanes::kAlong ? 768 : 96;
    const Index forward_bytes =
        2 * layers * size_for(width) * kItem + 144 * row_bytes + block_bytes / 2;
    forward = share(width, kMostParts, forward_bytes);
    // Each part of the backward pass has a hidden gradient of its own.
    const Index fit = job.grads[kHidden].data ? 16 * kMiB / block_bytes : 64;
    const Index backward_bytes =
        (job.grads[kWeight].item_size == kItem ? 384 : 576) * row_bytes + size_for(192) * kItem;
    backward =
        share(192, std::bit_floor<std::size_t>(std::clamp<Index>(fit, 4, 64)), backward_bytes);
    const Index range_bytes = forward_bytes + backward_bytes + 4 * block_bytes + logit_bytes;
    most_threads = std::max<Index>((differentiates ? 120 : 24) * kMiB / range_bytes, 2);
  }
};

}  // namespace fusedloss
