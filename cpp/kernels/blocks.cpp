#include "kernels/blocks.hpp"

#include "kernels/broadcast_sum.hpp"
#include "kernels/scratch.hpp"
#include "kernels/weights.hpp"

namespace fusedloss {
namespace {

// For each broadcast output, the sum of its gradient and then that of its curvature.
using Sums = std::vector<BroadcastSum>;

template <class T>
class Feeder {
  static constexpr Index W = kAbreast * kLanes<T>, kPitch = kBlock<T> + kLanes<T>;

 public:
  Feeder(const Job& job, double scale, void (*evaluate)(const Block<T>&, Totals&))
      : job_(job),
        shape_(job.shape),
        outputs_(job.output_count),
        scale_(scale),
        evaluate_(evaluate) {}

  Totals chunk(Index first, Index count, Index place, Sums& sums) const {
    Totals totals = kNoTotals;
    Block<T> block(job_, scale_);
    block.ahead = job_.samples > 65536 ? kBlock<T> : 0;
    const Index end = first + count;
    // The weights are checked here unless a pass before has done it.
    const bool weighs = job_.want == Want::kValue && job_.weight.data;
    if (!job_.weight.data) totals.weight = count;
    Index at = first;
    Tally tally;
    tally.add(totals);
    // Weights that are being checked are used while they are still in cache.
    for (Index n; (n = std::min(weighs ? 2 * kBlock<T> : count, (end - at) / W * W)) > 0 &&
                  point(block, at, n);
         at += n) {
      totals = weighs ? weigh(job_, at, n) : kNoTotals;
      evaluate_(block, totals);
      tally.add(totals);
    }
    if (at == end) return tally.totals();

    Scratch scratch;
    T* const buffers = scratch.take<T>((3 + 3 * outputs_) * kPitch);
    for (; at < end; at += kBlock<T>) {
      const Index n = std::min(kBlock<T>, end - at);
      totals = weighs ? weigh(job_, at, n) : kNoTotals;
      gather(block, at, n, buffers);
      evaluate_(block, totals);
      scatter(block, n, buffers);
      for (int p = 0, s = 0; p < outputs_ && !sums.empty(); ++p) {
        if (!block.grads[p] || !job_.grads[p].summed) continue;
        sums[s++].add(place, first, at, n, block.grads[p]);
        if (block.curvatures[p]) sums[s++].add(place, first, at, n, block.curvatures[p]);
      }
      tally.add(totals);
    }
    return tally.totals();
  }

 private:
  // Points the block at the arrays themselves. Fails unless they are all plain.
  bool point(Block<T>& block, Index first, Index count) const {
    bool plain = true;
    const auto find = [&](const View& view) FL_ALWAYS -> T* {
      if (!view.data) return nullptr;
      T* data = in_place<T>(shape_, view, first, count);
      plain &= data && !view.summed;
      return data;
    };
    block.first = first, block.count = count;
    block.weights = find(job_.weight), block.values = find(job_.values);
    block.inputs[0] = find(job_.target);
    for (int p = 0; p < outputs_; ++p) {
      block.inputs[1 + p] = find(job_.outputs[p]);
      block.grads[p] = find(job_.grads[p]), block.curvatures[p] = find(job_.curvatures[p]);
    }
    return plain;
  }

  // Whether the columns of a packed array lie side by side, and so are best moved together.
  bool interleaved(const View& view) const {
    return job_.packed && view.data && !view.summed && view.column_stride == view.item_size;
  }

  // Buffers come in this order: weights, values, target, outputs, gradients, curvatures.
  T* columns(T* buffers, int group) const { return buffers + (3 + group * outputs_) * kPitch; }

  void gather(Block<T>& block, Index first, Index count, T* buffers) const {
    const Index padded = round_up(count, W);
    const auto result = [&](const View& view, T* buffer) FL_ALWAYS -> T* {
      if (!view.data) return nullptr;
      T* data = padded == count && !view.summed ? in_place<T>(shape_, view, first, count) : nullptr;
      return data ? data : buffer;
    };
    const auto input = [&](const View& view, T* buffer) FL_ALWAYS {
      T* data = result(view, buffer);
      if (data == buffer) read_samples(shape_, view, first, count, buffer);
      return data;
    };
    // Padding holds ones, which are in range for every loss and never slow.
    for (int i = 0; padded != count && i < 3 + outputs_; ++i) {
      Vec<Several<T, kAbreast>>(i > 0).store(buffers + i * kPitch + padded - W);
    }
    block.first = first, block.count = padded;
    block.weights = input(job_.weight, buffers);
    if (!block.weights && padded != count) block.weights = std::fill_n(buffers, count, 1) - count;
    block.values = result(job_.values, buffers + kPitch);
    block.inputs[0] = input(job_.target, buffers + 2 * kPitch);
    const bool together = interleaved(job_.outputs[0]);
    if (together) {
      read_window(shape_, job_.outputs[0], {first, count, 0, outputs_}, Lanes::kAcross,
                  columns(buffers, 0), kPitch);
    }
    for (int p = 0; p < outputs_; ++p) {
      T* buffer = columns(buffers, 0) + p * kPitch;
      block.inputs[1 + p] = together ? buffer : input(job_.outputs[p], buffer);
      block.grads[p] = result(job_.grads[p], columns(buffers, 1) + p * kPitch);
      block.curvatures[p] = result(job_.curvatures[p], columns(buffers, 2) + p * kPitch);
    }
  }

  void scatter(const Block<T>& block, Index count, T* buffers) const {
    const auto put = [&](const View& view, const T* data, const T* buffer) FL_ALWAYS {
      if (data == buffer && !view.summed) write_samples(shape_, view, block.first, count, data);
    };
    const auto put_all = [&](const View* views, T* const* data, const T* buffer) FL_ALWAYS {
      if (interleaved(views[0])) {
        return write_window(shape_, views[0], {block.first, count, 0, outputs_}, Lanes::kAcross,
                            buffer, kPitch);
      }
      for (int p = 0; p < outputs_; ++p) put(views[p], data[p], buffer + p * kPitch);
    };
    put(job_.values, block.values, buffers + kPitch);
    put_all(job_.grads, block.grads, columns(buffers, 1));
    put_all(job_.curvatures, block.curvatures, columns(buffers, 2));
  }

  const Job& job_;
  const Shape& shape_;
  int outputs_;
  double scale_;
  void (*evaluate_)(const Block<T>&, Totals&);
};

template <class T>
Totals run(const Job& job, const Schedule& schedule, const Feeder<T>& feeder, double cost) {
  cost *= 16.0 / kLanes<T>;
  Index chunk = Schedule::chunk_size(job.samples, cost, kBlock<T>), wave = Schedule::kWave;
  Sums sums;
  for (int p = 0; p < job.output_count; ++p) {
    if (!job.grads[p].data || !job.grads[p].summed) continue;
    chunk = std::max(chunk, sums.emplace_back(job.shape, job.grads[p]).least_chunk());
    if (job.curvatures[p].data) sums.emplace_back(job.shape, job.curvatures[p]);
  }
  if (!sums.empty()) chunk = round_up(chunk, kBlock<T>);
  for (BroadcastSum& sum : sums) {
    wave = std::min(wave, sum.reserve(chunk, ceil_div(job.samples, chunk)));
  }
  return schedule.sum(
      job.samples, chunk, cost,
      [&](Index first, Index count, Index place) {
        return feeder.chunk(first, count, place, sums);
      },
      wave,
      [&](Index first, Index end) {
        for (BroadcastSum& sum : sums) sum.finish_wave(first, end);
      });
}

}  // namespace

Totals run_blocks(const Job& job, Runtime& runtime, const BlockEvaluator& evaluator) {
  const Schedule schedule(runtime, Subnormals::kKeep);
  Totals weighed = kNoTotals;
  Totals totals = weigh_and_evaluate(
      job, [&] { return weighed = weigh(job, schedule); },
      [&]<class T>(T, double scale) {
        const auto evaluate =
            std::get<!kIsFloat<T>>(std::tie(evaluator.in_float, evaluator.in_double));
        return run(job, schedule, Feeder<T>(job, scale, evaluate), evaluator.cost);
      });
  if (job.want != Want::kValue) totals.weight = weighed.weight;
  return totals;
}

}  // namespace fusedloss
