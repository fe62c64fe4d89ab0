// Cross-entropy of hidden weight' + bias, a block of rows at a time, so that the logits of all the
// rows never exist. The softmax is that of CrossEntropy, measured in parts.
#include <deque>

#include "kernels/entries.hpp"
#include "kernels/linear/layer.hpp"
#include "kernels/losses/cross_entropy.hpp"

namespace fusedloss {
namespace {

// Memory for a block's logits, which the gradient keeps, and for the parts of the hidden gradient.
constexpr Index kLogitBytes = Index{152} << 20, kPartBytes = Index{16} << 20,
                kHiddenBytes = Index{8} << 20;

template <class T>
struct LayerGrads {
  LayerGrad<T> weight, bias;
  LayerGrads(const Job& job, bool in_result) : weight(job, 1, in_result), bias(job, 2, in_result) {}
};

// Takes a range of samples through the layer. Each task owns a range of classes, and with it those
// rows of the weight's gradient and one part of the hidden gradient.
template <class T>
class RowBlocks {
  using Logits = Tile<T, Lanes::kAlong>;
  static constexpr Index kWidth = 384, kGroup = 16;  // classes to a tile; rows to a task

 public:
  RowBlocks(const Job& job, const Schedule& schedule, double scale, Index samples,
            const LayerGrads<T>& grads)
      : job_(job),
        schedule_(schedule),
        grads_(grads),
        depth_(job.columns),
        capacity_(block_rows(job, samples)),
        span_(class_span()),
        parts_(ceil_div(job.classes, span_)),
        loss_(job, scale, scratch_, capacity_),
        stats_(scratch_, capacity_),
        partial_(parts_, capacity_, loss_.inverse_temperature(), job.classes),
        samples_(capacity_),
        hidden_(hidden_buffer_.reserve<T>(capacity_ * depth_ + 1)) {}

  Totals run(Index first, Index end) {
    Tally tally;
    for (bool fresh = true; fresh || first < end; fresh = false) {
      Totals totals = kNoTotals;
      first = collect(first, end, totals);
      if (rows_ > 0) measure(totals);
      if (job_.want >= Want::kGrad) differentiate(fresh);
      tally.add(totals);
    }
    return tally.totals();
  }

 private:
  // The product needs about 256 rows to be efficient, and gains little past 1,024.
  static Index block_rows(const Job& job, Index samples) {
    Index most = std::min<Index>(1024, kHiddenBytes / sizeof(T) / (job.columns + 1));
    if (job.want >= Want::kGrad)
      most = std::min<Index>(most, kLogitBytes / sizeof(T) / round_up(job.classes, kWidth));
    most = std::max<Index>(most / 8 * 8, 8), samples = std::max<Index>(samples, 1);
    return round_up(ceil_div(samples, ceil_div(samples, most)), 8);
  }

  Index class_span() const {
    const Index fit = job_.grads[0].data ? kPartBytes / sizeof(T) / (capacity_ * depth_ + 1) : 64;
    return round_up(ceil_div(job_.classes, std::clamp<Index>(fit / 2 * 2, 4, 64)), 48);
  }

  Window row(Index sample) const { return {sample, 1, 0, depth_}; }

  // Gathers unmasked rows until the block is full, and returns the next sample. A masked row never
  // enters a product, where 0 * NaN would poison the weight's gradient.
  Index collect(Index first, Index end, Totals& totals) {
    Scratch scratch;
    const RowTargets<T> found(scratch, capacity_), &kept = loss_.targets;
    T* const zeros = scratch.take<T>(depth_ + 1);
    std::fill_n(zeros, depth_ + 1, 0);
    for (rows_ = 0; first < end && rows_ < capacity_;) {
      const Index count = std::min(capacity_ - rows_, end - first);
      found.read_labels(job_, first, count, totals);
      for (Index i = 0; i < count; ++i, ++first) {
        if (found.live[i] == 0) {
          store_row(first, zeros, zeros);
          continue;
        }
        read_window(job_.shape, job_.outputs[0], row(first), Lanes::kAlong,
                    hidden_ + rows_ * depth_, depth_);
        kept.weights[rows_] = found.weights[i], kept.labels[rows_] = found.labels[i];
        kept.masses[rows_] = found.masses[i];
        samples_[rows_++] = first;
      }
    }
    kept.mark_live(rows_);
    return first;
  }

  void store_row(Index sample, const T* value, const T* grad) const {
    if (job_.values.data && value) write_samples(job_.shape, job_.values, sample, 1, value);
    if (job_.grads[0].data && grad)
      write_window(job_.shape, job_.grads[0], row(sample), Lanes::kAlong, grad, depth_);
  }

  // Calls use(part, tile, spare statistics, weight) for each tile of classes. The tile's output is
  // its logits.
  template <class Use>
  void each_tile(int products, const Use& use) {
    const bool keeps = job_.want >= Want::kGrad;
    T* const kept = keeps ? logits_.reserve<T>(capacity_ * round_up(job_.classes, 16)) : nullptr;
    const double cost = 0.012 * products * (rows_ + 8) * job_.classes * (depth_ + 10);
    schedule_.each(parts_, cost, [&](Index part) {
      Scratch scratch;
      T* const converted = scratch.take<T>(kWidth * depth_ + 1);
      T* const own = scratch.take<T>(keeps ? 0 : kWidth * capacity_);
      const Stats<T> found(scratch, capacity_);
      found.clear();
      Logits tile(job_, scratch, capacity_, kWidth);
      for (Index c = part * span_, end = std::min(job_.classes, c + span_); c < end; c += kWidth) {
        tile.window = {0, rows_, c, std::min(kWidth, end - c)};
        tile.outputs[0] = {keeps ? kept + c * capacity_ : own, round_up(tile.window.columns, 16)};
        use(part, tile, found,
            [&] { return weight_tile(job_, c, tile.window.columns, converted); });
        schedule_.check_interrupt();
      }
    });
  }

  Matrix<T> hidden() const { return {hidden_, rows_, depth_, depth_}; }
  static Matrix<T> logits(const Logits& tile) {
    return {tile.outputs[0].data, tile.window.rows, tile.window.columns, tile.outputs[0].pitch};
  }

  void measure(Totals& totals) {
    for (Index part = 0; part < parts_; ++part) partial_.clear(part);
    each_tile(1, [&](Index part, Logits& tile, const Stats<T>& found, const auto& weight) {
      project(job_, hidden(), weight(), tile.window.column, logits(tile));
      Totals unused = kNoTotals;
      loss_.measure(tile, found, unused);
      partial_.add(part, found, rows_);
    });
    partial_.total(parts_, rows_, stats_);
    loss_.finish(stats_, rows_, totals);
    for (Index r = 0; r < rows_; ++r) store_row(samples_[r], loss_.values + r, nullptr);
  }

  void differentiate(bool fresh) {
    const Index size = rows_ * depth_;
    T* const parts =
        job_.grads[0].data ? parts_buffer_.reserve<T>(parts_ * capacity_ * depth_ + 1) : nullptr;
    each_tile(2, [&](Index part, Logits& tile, const Stats<T>&, const auto& weight) {
      const Index first = tile.window.column, count = tile.window.columns;
      if (fresh) grads_.weight.clear(first, count), grads_.bias.clear(first, count);
      tile.grads[0] = tile.outputs[0];
      loss_.emit(tile, stats_, false);
      const Matrix<T> grad = logits(tile);
      if (grads_.weight) add_transposed_product(grads_.weight.tile(first, count), grad, hidden());
      if (grads_.bias) add_rows(grad, grads_.bias.tile(first, count).data);
      if (!parts) return;
      if (first == part * span_) std::fill_n(parts + part * size, size, 0);
      add_product(Matrix<T>{parts + part * size, rows_, depth_, depth_}, grad, weight());
    });
    if (!parts) return;
    schedule_.each(ceil_div(rows_, kGroup), 0.1 * parts_ * size, [&](Index group) {
      for (Index r = group * kGroup; r < std::min(rows_, (group + 1) * kGroup); ++r) {
        add_rows(Matrix<T>{parts + size + r * depth_, parts_ - 1, depth_, size},
                 parts + r * depth_);
        store_row(samples_[r], nullptr, parts + r * depth_);
      }
    });
  }

  static void add_rows(Matrix<T> matrix, T* __restrict sum) {
    for (Index r = 0; r < matrix.rows; ++r) {
      for (Index c = 0; c < matrix.columns; ++c) sum[c] += matrix.data[r * matrix.pitch + c];
    }
  }

  const Job& job_;
  const Schedule& schedule_;
  const LayerGrads<T>& grads_;
  const Index depth_, capacity_, span_, parts_;
  Scratch scratch_;
  CrossEntropy<T> loss_;
  Stats<T> stats_;
  PartialStats<T> partial_;
  std::vector<Index> samples_;  // where each row of the block came from
  Buffer hidden_buffer_, logits_, parts_buffer_;
  T* hidden_;
  Index rows_ = 0;
};

template <class T>
Totals run(const Job& job, const Schedule& schedule, double scale) {
  // A small layer has too few classes to share out. Its tasks take ranges of rows instead, each
  // with a gradient of its own.
  const Index layer_bytes = job.classes * (job.columns + 1) * sizeof(T);
  const Index ranges =
      job.classes > 4096
          ? 1
          : std::min({job.samples / 256, kPartBytes / layer_bytes, Index{32}}) / 2 * 2;
  std::deque<LayerGrads<T>> grads;
  grads.emplace_back(job, true);
  Totals totals;
  if (ranges < 2) {
    totals = RowBlocks<T>(job, schedule, scale, job.samples, grads[0]).run(0, job.samples);
  } else {
    const Index chunk = ceil_div(job.samples, ranges);
    while (std::ssize(grads) < ceil_div(job.samples, chunk)) grads.emplace_back(job, false);
    const auto range = [&](Index first, Index count, Index place) {
      return RowBlocks<T>(job, schedule.nested(), scale, count, grads[place])
          .run(first, first + count);
    };
    totals =
        schedule.sum(job.samples, chunk, 0.01 * layer_bytes, range, ranges, [](Index, Index) {});
    for (Index i = 1; i < std::ssize(grads); ++i)
      grads[0].weight.add(grads[i].weight), grads[0].bias.add(grads[i].bias);
  }
  grads[0].weight.store(), grads[0].bias.store();
  return totals;
}

}  // namespace

Totals run_linear_cross_entropy(const Job& job, Runtime& runtime) {
  const Schedule schedule(runtime, Subnormals::kFlush);
  return weigh_and_evaluate(
      job, [&] { return weigh_labels(job, schedule); },
      [&]<class T>(T, double scale) { return run<T>(job, schedule, scale); });
}

}  // namespace fusedloss
