// A loss on one block of a layer's outputs, as a small job of its own.
#pragma once

#include "kernels/loops/passes.hpp"

namespace fusedloss {

// The outputs of a block of rows, or their gradient.
template <class T>
struct Planes {
  T* data;
  Index row_step, output_step;
  T& at(Index row, Index output) const { return data[row * row_step + output * output_step]; }
};

template <class T>
class BlockLoss {
 public:
  BlockLoss(const Pass& pass, const Loop& loss, Scratch& scratch, Planes<T> outputs,
            Planes<T> grads, Index capacity)
      : pass_(pass),
        outer_(pass.job),
        loss_(loss),
        capacity_(capacity),
        buffers_(scratch.take<double>((kTargets + outer_.target_count) * capacity)) {
    job_.settings = outer_.settings;
    job_.want = outer_.want;
    job_.in_double = pass.in_double;
    job_.packed = job_.in_place = false;
    job_.divides_by_weight = outer_.divides_by_weight;
    job_.divisor = outer_.divisor;
    job_.output_count = outer_.classes ? 1 : outer_.layer_outputs;
    job_.target_count = outer_.target_count;
    job_.columns = job_.classes = outer_.classes;
    job_.statistic_count = outer_.statistic_count;
    job_.shape.axes = job_.position_shape.axes = 1;
    describe(job_.position, nullptr, Type::kUInt8, 1, 1);
    job_.position.column_stride = 0;
    for (int p = 0; p < job_.output_count; ++p) {
      describe_plane(job_.outputs[p], outputs, p);
      describe_plane(job_.grads[p], grads, p);
      if (job_.want < Want::kGrad) job_.grads[p].data = nullptr;
      job_.curvatures[p].data = nullptr;
    }
  }

  // From the outputs of these samples to their gradient.
  Totals run(Range rows, const Schedule& schedule) {
    job_.samples = job_.shape.extent[0] = job_.position_shape.extent[0] = rows.count;
    read_into(job_.target, outer_.target, rows, buffer(kTargets), job_.target_count);
    read_into(job_.weight, outer_.weight, rows, buffer(kWeights));
    read_into(job_.upstream, outer_.upstream, rows, buffer(kUpstream));
    point(job_.values, outer_.values, rows, buffer(kValues));
    const bool gives_statistics = job_.want == Want::kValue;
    for (int i = 0; i < job_.statistic_count; ++i) {
      if (gives_statistics) {
        point(job_.statistics[i], outer_.statistics[i], rows, buffer(kStatistics + i));
      } else {
        read_into(job_.statistics[i], outer_.statistics[i], rows, buffer(kStatistics + i));
      }
    }

    Totals found =
        loss_.evaluate({job_, schedule, pass_.in_double, pass_.weight_scale, pass_.grad_scale});
    if (faulty(found)) {
      const Fault fault = std::exchange(found.fault, kNoTotals.fault);
      report(found, outer_, fault.argument, rows.first + fault.position, fault.value);
    }
    write_back(job_.values, outer_.values, rows, buffer(kValues));
    for (int i = 0; gives_statistics && i < job_.statistic_count; ++i) {
      write_back(job_.statistics[i], outer_.statistics[i], rows, buffer(kStatistics + i));
    }
    return found;
  }

 private:
  enum { kWeights, kUpstream, kValues, kStatistics, kTargets = kStatistics + kMaxStatistics };
  double* buffer(int number) const { return buffers_ + number * capacity_; }

  static void describe(View& view, void* data, Type type, int item_size, Index stride) {
    view.data = static_cast<char*>(data);
    view.type = type;
    view.flat = true;
    view.swapped = view.broadcast = view.summed = view.has_rows = false;
    view.item_size = view.column_stride = item_size;
    view.strides[0] = stride;
  }

  void describe_plane(View& view, Planes<T> planes, int output) const {
    const Type type = kIsFloat<T> ? Type::kFloat32 : Type::kFloat64;
    describe(view, &planes.at(0, output), type, sizeof(T), planes.row_step * sizeof(T));
    view.has_rows = outer_.classes;
    view.column_stride = planes.output_step * sizeof(T);
  }

  // At the rows of `whole` if one stride steps through them. Otherwise at `spare`, and false.
  bool point(View& view, const View& whole, Range rows, double* spare) const {
    view.data = nullptr;
    if (!whole.data) return true;
    if (!evenly_spaced(outer_.shape, whole, rows.first, rows.count)) {
      describe(view, spare, Type::kFloat64, sizeof(double), sizeof(double));
      view.column_stride = capacity_ * sizeof(double);
      return false;
    }
    describe(view, whole.data + offset_of(outer_.shape, whole, rows.first), whole.type,
             whole.item_size, step_of(outer_.shape, whole));
    view.swapped = whole.swapped;
    view.column_stride = whole.column_stride;
    return true;
  }

  void read_into(View& view, const View& whole, Range rows, double* spare, int columns = 1) const {
    if (point(view, whole, rows, spare)) return;
    read_columns(outer_.shape, whole, rows, columns, spare, capacity_);
  }

  // Results that point() could not place where they belong.
  void write_back(const View& view, const View& whole, Range rows, const double* spare) const {
    if (view.data != reinterpret_cast<const char*>(spare)) return;
    write_samples(outer_.shape, whole, rows.first, rows.count, spare);
  }

  const Pass& pass_;
  const Job& outer_;
  const Loop& loss_;
  const Index capacity_;
  double* const buffers_;
  Job job_;
};

}  // namespace fusedloss
