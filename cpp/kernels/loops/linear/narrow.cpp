#include "kernels/loops/linear/narrow.hpp"

#include "kernels/loops/linear/dense_rows.hpp"
#include "kernels/loops/linear/sparse_rows.hpp"

namespace fusedloss {
namespace {

// `Input` is DenseRows or SparseRows. Each chunk of rows adds up a gradient of its own, in double.
template <class Input>
class NarrowLayer {
  using T = typename Input::Number;

 public:
  NarrowLayer(const Pass& pass, const Loop& loss)
      : pass_(pass),
        job_(pass.job),
        loss_(loss),
        capacity_(std::min(Input::block_rows(job_), round_up(job_.samples, 8))),
        weight_size_(Input::weight_size(job_)),
        sum_size_(round_up(job_.layer_outputs + (job_.grads[kWeight].data ? weight_size_ : 0), 16)),
        scratch_(pass.schedule.shelf()),
        weight_(scratch_.take<T>(weight_size_)),
        bias_(scratch_.take<T>(job_.layer_outputs)) {
    std::fill_n(weight_, weight_size_, 0);
    const auto [grid, pitch] = weight_grid(job_.outputs[kWeight]);
    read(grid, weight_, pitch);
    Layer::of_outputs(job_).read_bias({0, job_.layer_outputs}, bias_);
  }

  Totals run() {
    const Chunking chunking = chunking_of_rows();
    const Index chunks = ceil_div(job_.samples, chunking.size);
    double* const sums = scratch_.take<double>(chunks * sum_size_);
    const auto run_chunk = [&](Range rows, Index place, const Schedule& own) {
      std::fill_n(sums + place * sum_size_, sum_size_, 0);
      return run_rows(rows, sums + place * sum_size_, own);
    };
    const Totals totals = pass_.schedule.sum(chunking, run_chunk, [](Range) {});
    if (faulty(totals)) return totals;
    add_rows(Matrix<double>{sums + sum_size_, chunks - 1, sum_size_, sum_size_}, sums);
    if (const View& view = job_.grads[kBias]; view.data) {
      write(grid_of(view, {0, job_.layer_outputs}, {0, 1}), sums, 1);
    }
    if (const View& view = job_.grads[kWeight]; view.data) {
      const auto [grid, pitch] = weight_grid(view);
      write(grid, sums + job_.layer_outputs, pitch);
    }
    return totals;
  }

 private:
  // The weight or its gradient, and the pitch of its lines in the layout of `Input`.
  std::pair<Grid, Index> weight_grid(const View& view) const {
    const Planes<T> layout = Input::weight_layout(job_);
    const Grid by_rows = grid_of(view, {0, job_.weight_rows}, {0, job_.columns});
    if (layout.row_step == 1) return {by_rows, layout.output_step};
    return {{view, view.data, job_.columns, by_rows.step, job_.weight_rows, by_rows.line_stride},
            layout.row_step};
  }

  // The chunks are the same whatever is wanted, so that the value has the same bits. There are so
  // few that clearing and adding their gradients is little beside the rest.
  Chunking chunking_of_rows() const {
    const double each =
        0.1 * Input::elements_a_row(job_) * (1 + 0.3 * job_.weight_rows) + 1.5 * job_.layer_outputs;
    const double worthwhile = job_.samples * each / (5e3 + 4 * weight_size_);
    const Index fit = std::max<Index>((32 << 20) / sizeof(double) / (weight_size_ + 1), 2);
    const Index chunks = std::clamp<double>(worthwhile, 1, std::min<Index>(fit, 128));
    const Index size = round_up(ceil_div(job_.samples, chunks), capacity_);
    return {.samples = {0, job_.samples}, .nanoseconds_each = each, .size = size};
  }

  // `sums` has the bias's gradient, and then the weight's.
  Totals run_rows(Range all, double* sums, const Schedule& schedule) const {
    Scratch scratch(schedule.shelf());
    const Planes<T> outputs = new_planes(scratch), grads = new_planes(scratch);
    T* const offsets = scratch.take<T>(capacity_);
    Input input(job_, weight_, scratch, capacity_);
    BlockLoss<T> loss(pass_, loss_, scratch, outputs, grads, capacity_);
    const auto block_at = [&](Index first) {
      return Range{first, std::min(capacity_, job_.samples - first)};
    };
    Tally tally;
    for (Range rows = block_at(all.first); rows.first < all.end(); rows = block_at(rows.end())) {
      Totals found = kNoTotals;
      found.fault = input.forward(rows, block_at(rows.end()), outputs);
      if (faulty(found)) return found;
      add_bias(outputs, rows, offsets);
      tally.add(loss.run(rows, schedule));
      if (job_.want >= Want::kGrad) {
        input.backward(grads, job_.grads[kWeight].data ? sums + job_.layer_outputs : nullptr);
        if (job_.grads[kBias].data) add_bias_grad(grads, rows.count, sums);
        if (job_.grads[kOffset].data) store_offset_grad(grads, rows, offsets);
      }
      if (rows.first / capacity_ % 64 == 63) schedule.check_interrupt();
    }
    return tally.totals();
  }

  Planes<T> new_planes(Scratch& scratch) const {
    Planes<T> planes = Input::output_layout(job_, capacity_);
    const Index size =
        std::max(capacity_ * planes.row_step, job_.layer_outputs * planes.output_step);
    planes.data = scratch.take<T>(size);
    if (planes.row_step > 1) std::fill_n(planes.data, size, 0);  // the lanes past the last output
    return planes;
  }

  // And the offset.
  void add_bias(Planes<T> outputs, Range rows, T* offsets) const {
    either(outputs.row_step == 1, [&](auto is_contiguous) {
      const Index step = is_contiguous ? 1 : outputs.row_step;
      for (Index p = 0; p < job_.layer_outputs; ++p) {
        T* const output = &outputs.at(0, p);
        const T bias = bias_[p];
        if (p < job_.weight_rows) {
          for (Index r = 0; r < rows.count; ++r) output[r * step] += bias;
        } else {
          for (Index r = 0; r < rows.count; ++r) output[r * step] = bias;
        }
      }
      const View& view = job_.outputs[kOffset];
      if (!view.data) return;
      const T* const offset = in_place_or_read(job_.shape, view, rows.first, rows.count, offsets);
      T* const output = &outputs.at(0, job_.settings->offset_output);
      for (Index r = 0; r < rows.count; ++r) output[r * step] += offset[r];
    });
  }

  void add_bias_grad(Planes<T> grads, Index rows, double* sums) const {
    if (grads.row_step > 1) {
      return add_rows(Matrix<T>{grads.data, rows, job_.layer_outputs, grads.row_step}, sums);
    }
    for (Index p = 0; p < job_.layer_outputs; ++p) {
      Wide<T> sum = 0;
      for (Index r = 0; r < rows; r += kLanes<T>) {
        sum += widen(Vec<T>::load(&grads.at(r, p), std::min<Index>(kLanes<T>, rows - r), 0));
      }
      sums[p] += sum_lanes(sum);
    }
  }

  void store_offset_grad(Planes<T> grads, Range rows, T* spare) const {
    for (Index r = 0; r < rows.count; ++r) spare[r] = grads.at(r, job_.settings->offset_output);
    write_samples(job_.shape, job_.grads[kOffset], rows.first, rows.count, spare);
  }

  const Pass& pass_;
  const Job& job_;
  const Loop& loss_;
  const Index capacity_, weight_size_, sum_size_;
  Scratch scratch_;
  T *const weight_, *const bias_;
};

template <class Input>
Totals run_narrow(const Pass& pass, const Loop& loss) {
  return NarrowLayer<Input>(pass, loss).run();
}

template <class S>
Totals run_sparse(Pass pass, const Loop& loss) {
  pass.in_double = true;
  return pass.job.sparse.wide_indices ? run_narrow<SparseRows<S, std::int64_t>>(pass, loss)
                                      : run_narrow<SparseRows<S, std::int32_t>>(pass, loss);
}

}  // namespace

Totals evaluate_after_layer(const Pass& pass, const Loop& loss) {
  const Job& job = pass.job;
  if (job.sparse.values) {
    return job.sparse.wide_values ? run_sparse<double>(pass, loss) : run_sparse<float>(pass, loss);
  }
  return again_if_not_finite(pass, [&](const Pass& own) {
    if (!own.in_double) return run_narrow<DenseRows<float, float>>(own, loss);
    return job.outputs[kHidden].type <= Type::kFloat32
               ? run_narrow<DenseRows<float, double>>(own, loss)
               : run_narrow<DenseRows<double, double>>(own, loss);
  });
}

// Only the loss can tell whether its outputs are bad, so a job in place is first run for its value.
Totals weigh_after_layer(const Pass& pass, const Loop& loss) {
  if (!pass.job.in_place) return loss.weigh(pass);
  Job job = pass.job;
  job.in_place = false;
  Totals totals = loss.weigh(pass.for_job(job));
  job.want = Want::kValue;
  job.values.data = nullptr;
  for (View& grad : job.grads) grad.data = nullptr;
  if (!faulty(totals)) totals.fault = evaluate_after_layer(pass.for_job(job), loss).fault;
  return totals;
}

}  // namespace fusedloss
