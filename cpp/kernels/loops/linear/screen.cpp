#include "kernels/loops/linear/screen.hpp"

#include <numeric>

#include "kernels/math/log.hpp"

#ifdef FL_INTEGER_DOTS
namespace fusedloss {
namespace {

using V = Vec<float>;
constexpr Index W = kLanes<float>;

// Below these, the softmax itself costs more than integers save.
constexpr Index kLeastDepth = 128, kLeastClasses = 4097;
// No estimate is taken to be further out than so many standard deviations.
constexpr double kReach = 6;

struct Level {
  Index least_rows;  // that repay the rounding of the weight
  // A logit is doubtful if its share times its error is above this part of the tolerance.
  double doubt;
  // A doubtful logit costs as much as several estimates, so a block with more is left to float.
  double most_doubtful;
  // Limits on a block's bounds, in tolerances: on their root mean square, and on the largest.
  double most_typical, most_single;
};
constexpr Level kWords = {
    .least_rows = 49, .doubt = 0.1, .most_doubtful = 0.1, .most_typical = 1.4, .most_single = 8};
constexpr Level kBytes = {
    .least_rows = 24, .doubt = 0.15, .most_doubtful = 0.2, .most_typical = 2, .most_single = 10};
// The errors of many classes average out in a value, but each stays in its own class's gradient.
constexpr double kDoubtWithGradient = 0.02, kDoubtWithEntropy = 0.04;
constexpr double kToleranceOfBytes = 1e-3;

const Level& level_of(const CentredRows& rows) { return rows.in_bytes ? kBytes : kWords; }

Precision precision_of(const Job& job) {
  const Precision asked = job.settings->precision;
  if (asked == Precision::kMedium && job.want >= Want::kGrad) return Precision::kHigh;
  if (asked != Precision::kByWeight) return asked;
  return job.outputs[kWeight].type < Type::kFloat32 ? Precision::kHigh : Precision::kHighest;
}

// A few dot products side by side, so that none waits for itself. Each has the same bits in any
// company.
struct Dots {
  static constexpr int kCount = 4;
  const float *left[kCount], *right[kCount];

  std::array<float, kCount> of_length(Index length) const {
    V sums[kCount] = {0, 0, 0, 0};
    for_each_place<float>(length, [&](auto place) FL_ALWAYS {
      for_each_constant<kCount>([&](auto i) FL_ALWAYS {
        sums[i] = fma(place.load(left[i]), place.load(right[i]), sums[i]);
      });
    });
    return {sum_lanes(sums[0]), sum_lanes(sums[1]), sum_lanes(sums[2]), sum_lanes(sums[3])};
  }
};

}  // namespace

bool Screen::suits(const Job& job) {
  const Precision precision = precision_of(job);
  const Level& level = precision == Precision::kMedium ? kBytes : kWords;
  return precision != Precision::kHighest && has_integer_dots() &&
         job.samples >= level.least_rows && job.columns >= kLeastDepth &&
         job.classes >= kLeastClasses;
}

Screen::Screen(const Job& job, const Schedule& schedule, const LinearSizes<float>& sizes,
               Scratch& scratch)
    : layer_(Layer::of_outputs(job)),
      schedule_(schedule),
      parts_(sizes.forward),
      capacity_(sizes.block_rows),
      pitch_(sizes.pitch_for(parts_.tile_width)),
      centred_(layer_, precision_of(job) == Precision::kMedium, capacity_, scratch),
      differentiates_(job.want >= Want::kGrad),
      rows_(scratch, capacity_),
      tails_(scratch.take<float>(parts_.count * Table<Part::Tail, float>::size_for(capacity_))) {}

Table<Screen::Part::Tail, float> Screen::tail_of(Index part) const {
  return {tails_ + part * Table<Part::Tail, float>::size_for(capacity_), capacity_};
}

template <bool kCaps>
FL_INLINE V Screen::exponent(V logit) const {
  if (!kCaps) return logit * (1 / softmax_.temperature);
  const V capped =
      softmax_.softcap * tanh(logit * (1 / (softmax_.softcap * softmax_.temperature))).value;
  return select(logit == -kInf, -kInf, capped);
}

double Screen::doubt() const {
  if (differentiates_) return kDoubtWithGradient;
  return softmax_.weighs_gaps && !centred_.in_bytes ? kDoubtWithEntropy : level_of(centred_).doubt;
}

bool Screen::begin(Matrix<float> hidden, const LabelledSoftmax& softmax) {
  hidden_ = hidden;
  softmax_ = softmax;
  // At "medium", no order is promised.
  softmax_.orders &= !centred_.in_bytes;
  if (hidden.rows < level_of(centred_).least_rows) return false;
  // The errors of a mean vanish only if it is over many classes.
  if (softmax.averages) {
    Scratch scratch(schedule_.shelf());
    float* const bias = scratch.take<float>(layer_.classes);
    layer_.read_bias({0, layer_.classes}, bias);
    const Index masked = std::count(bias, bias + layer_.classes, -kInf);
    if (softmax.weighs_classes || layer_.classes - masked < kLeastClasses) return false;
  }
  prepare_rows();
  scout();
  return set_tolerances() && few_are_doubtful();
}

void Screen::prepare_rows() {
  centred_.begin(hidden_);
  rows_.clear();
  const auto prepare_panel = [&](Index panel, const Schedule& own) {
    const Range rows = piece(panel * kPanel<float>, kPanel<float>, hidden_.rows);
    centred_.prepare(hidden_, rows.first, own.shelf());
    Scratch scratch(own.shelf());
    float* const converted = scratch.take<float>(layer_.room_for_weights<float>(1));
    for (Index r = rows.first; r < rows.end(); ++r) {
      const Range label = {static_cast<Index>(softmax_.labels[r]), 1};
      Dots dots;
      std::ranges::fill(dots.left, layer_.weights_of(label, converted).data);
      std::ranges::fill(dots.right, hidden_.row(r));
      layer_.read_bias(label, rows_.label_logit + r);
      rows_.label_logit[r] += dots.of_length(layer_.depth)[0];
    }
  };
  schedule_.each(ceil_div(hidden_.rows, kPanel<float>), 1.0 * hidden_.rows * layer_.depth,
                 prepare_panel);
}

// The block's labels are a sample of its likely classes. So are the first of most vocabularies.
void Screen::scout() const {
  constexpr Index kFirst = 192;
  const Index rows = hidden_.rows, width = parts_.tile_width;
  Scratch scratch(schedule_.shelf());
  Index* const scouts = scratch.take<Index>(kFirst + rows);
  std::iota(scouts, scouts + kFirst, 0);
  std::copy_n(softmax_.labels, rows, scouts + kFirst);
  std::sort(scouts, scouts + kFirst + rows);
  const Index count = std::unique(scouts, scouts + kFirst + rows) - scouts;
  const Index tasks = ceil_div(count, width);
  const Matrix<float> bounds = {scratch.take<float>(tasks * pitch_), tasks, rows, pitch_};
  const Matrix<float> tops = {scratch.take<float>(tasks * pitch_), tasks, rows, pitch_};

  const auto scout_some = [&](Index task, const Schedule& own) {
    Scratch own_scratch(own.shelf());
    const Part part(*this, task, own_scratch);
    const Range some = piece(task * width, width, count);
    const Index *const first = scouts + some.first, *const end = scouts + some.end();
    const Matrix<float> logits = part.estimate(first, some.count, own_scratch);
    for (Index r = 0; r < rows; ++r) {
      const Index* const label = std::lower_bound(first, end, softmax_.labels[r]);
      if (label != end && *label == softmax_.labels[r]) logits.row(label - first)[r] = -kInf;
    }
    for (Index r = 0; r < rows; r += W) {
      V top = -kInf, highest = std::numeric_limits<float>::lowest(), sum = 0;
      for (Index k = 0; k < some.count; ++k) {
        const V error = V::load(centred_.row_units + r) * part.estimates_.class_norms[k] +
                        V::load(centred_.row_norms + r) * part.estimates_.class_units[k];
        const V logit = V::load(logits.row(k) + r);
        const V y = softmax_.softcap ? exponent<true>(logit) : exponent<false>(logit);
        top = max(logit - kReach * error, top);
        highest = max(y, highest);
        y.store(logits.row(k) + r);
      }
      for (Index k = 0; k < some.count; ++k) sum += rough_exp(V::load(logits.row(k) + r) - highest);
      (highest + log(sum)).store(bounds.row(task) + r);
      top.store(tops.row(task) + r);
    }
  };
  schedule_.each(tasks, product_cost(rows, count, layer_.depth), scout_some, parts_.most_threads);

  for (Index r = 0; r < rows; r += W) {
    V top = V::load(rows_.label_logit + r), bound = V::load(bounds.data + r);
    for (Index task = 0; task < tasks; ++task) {
      top = max(V::load(tops.row(task) + r), top);
      const V other = V::load(bounds.row(task) + r);
      if (task > 0) bound = max(bound, other) + softplus(-abs(bound - other)).value;
    }
    top.store(rows_.top + r);
    bound.store(rows_.log_bound + r);
  }
}

// float's own error in a loss is about 1e-7 of the size of the likely logits, or of the terms that
// make them up.
bool Screen::set_tolerances() const {
  for (Index r = 0; r < hidden_.rows; ++r) {
    // Centring has made the two factors alike.
    const double norm = centred_.row_norms[r] / kErrorPerUnit;
    const double spread = norm * norm / std::sqrt(layer_.depth) / softmax_.temperature;
    const double size = std::abs(rows_.log_bound[r]) + spread;
    if (!(size + std::abs(centred_.terms[r]) + std::abs(rows_.label_logit[r]) < 1e30)) return false;
    rows_.tolerance[r] =
        centred_.in_bytes ? kToleranceOfBytes : std::clamp(1e-7 * size, 2.5e-7, 1e-5);
  }
  return true;
}

// Judged by classes from all over the vocabulary.
bool Screen::few_are_doubtful() const {
  constexpr Index kSample = 48;
  Index classes[kSample], doubtful = 0;
  for (Index i = 0; i < kSample; ++i) classes[i] = (2 * i + 1) * layer_.classes / (2 * kSample);
  Scratch scratch(schedule_.shelf());
  const Part part(*this, 0, scratch);
  const Matrix<float> logits = part.estimate(classes, kSample, scratch);
  for (Index r = 0; r < hidden_.rows; r += W) {
    part.mark_doubtful(logits, r);
    doubtful += part.marks_.count(kSample);
  }
  return doubtful <= level_of(centred_).most_doubtful * kSample * hidden_.rows;
}

bool Screen::was_accurate() const {
  const Level& level = level_of(centred_);
  double sum = 0;
  for (Index r = 0; r < hidden_.rows; ++r) {
    double shares = 0, variance = 0;
    for (Index part = 0; part < parts_.count; ++part) {
      const auto tail = tail_of(part);
      shares += tail.shares[r];
      variance += tail.variance[r] + static_cast<double>(tail.coherent[r]) * tail.coherent[r];
    }
    const double ratio = std::sqrt(variance) / (shares * rows_.tolerance[r]);
    if (!(ratio <= level.most_single)) return false;
    sum += ratio * ratio;
  }
  return sum <= level.most_typical * level.most_typical * hidden_.rows;
}

Screen::Part::Part(const Screen& screen, Index number, Scratch& scratch)
    : screen_(screen),
      estimates_(screen.centred_, screen.parts_.tile_width, number, scratch),
      tail_(screen.tail_of(number)),
      marks_(scratch, screen.parts_.tile_width),
      bias_(scratch.take<float>(screen.parts_.tile_width)),
      converted_(
          scratch.take<float>(screen.layer_.room_for_weights<float>(screen.parts_.tile_width))) {
  tail_.clear();
}

// Of classes that lie anywhere.
Matrix<float> Screen::Part::estimate(const Index* classes, Index count, Scratch& scratch) const {
  const Layer& layer = screen_.layer_;
  const Index pitch = screen_.pitch_, depth = layer.depth;
  const Matrix<float> logits = {scratch.take<float>(count * pitch), count, screen_.hidden_.rows,
                                pitch};
  const Matrix<float> weights = {scratch.take<float>(count * depth), count, depth, depth};
  for (Index k = 0; k < count; ++k) {
    read(grid_of(layer.weight, {classes[k], 1}, {0, depth}), weights.row(k), depth);
    layer.read_bias({classes[k], 1}, bias_ + k);
  }
  estimates_.fill(logits, weights, bias_, classes[0], {});
  return logits;
}

void Screen::Part::fill(const LogitTile<float>& tile) const {
  const Layer& layer = screen_.layer_;
  const Matrix<float> logits = tile.matrix, weights = layer.weights_of(tile.classes, converted_);
  layer.read_bias(tile.classes, bias_);
  estimates_.fill(logits, weights, bias_, tile.classes.first, layer.weights_after(tile.classes));
  const auto set_labels = [&](const auto& logit_of) {
    for (Index r = 0; r < logits.columns; ++r) {
      const Index k = static_cast<Index>(screen_.softmax_.labels[r]) - tile.classes.first;
      if (k >= 0 && k < logits.rows) logits.row(k)[r] = logit_of(r);
    }
  };
  set_labels([](Index) { return -kInf; });
  for (Index r = 0; r < logits.columns; r += W) {
    mark_doubtful(logits, r);
    recompute(logits, weights, r);
  }
  set_labels([&](Index r) { return screen_.rows_.label_logit[r]; });
}

// For a register of rows. The logits that it does not mark join the tail. A NaN is marked.
void Screen::Part::mark_doubtful(Matrix<float> logits, Index first_row) const {
  const auto of_rows = [&](const float* array) { return V::load(array + first_row); };
  const auto& rows = screen_.rows_;
  const LabelledSoftmax& softmax = screen_.softmax_;
  const V cooling = 1 / softmax.temperature, reach = kReach * softmax.temperature;
  const V row_unit = of_rows(screen_.centred_.row_units) * cooling;
  const V row_norm = of_rows(screen_.centred_.row_norms) * cooling;
  const V log_bound = of_rows(rows.log_bound), label = of_rows(rows.label_logit),
          top = of_rows(rows.top);
  const V most = of_rows(rows.tolerance) * screen_.doubt();
  const Mask<float> is_row = V::load(kColumnNumbers<float>.data()) < logits.columns - first_row;
  const float *const class_norms = estimates_.class_norms, *const class_units =
                                                               estimates_.class_units;
  const Marks marks = marks_;

  Tail<V> tail = {of_rows(tail_.shares), of_rows(tail_.coherent), of_rows(tail_.variance)};
  either(softmax.softcap > 0, [&](auto caps) FL_ALWAYS {
    either(softmax.orders, [&](auto orders) FL_ALWAYS {
      for (Index k = 0; k < logits.rows; ++k) {
        const V logit = of_rows(logits.row(k));
        const V coherent = row_unit * class_norms[k],
                error = fma(row_norm, class_units[k], coherent);
        const V gap =
            caps ? screen_.exponent<true>(logit) - log_bound : fma(logit, cooling, -log_bound);
        // A large error could hide a large share.
        const V share = rough_exp(fma(4 * error, error, gap)), risk = share * error;
        Mask<float> is_safe = risk <= most;
        if (orders) is_safe = is_safe & (min(abs(logit - label), top - logit) > reach * error);
        marks.set(k, is_row & !is_safe);
        tail.shares += keep(is_safe, share);
        tail.coherent = select(is_safe, fma(share, coherent, tail.coherent), tail.coherent);
        tail.variance = select(is_safe, fma(risk, risk, tail.variance), tail.variance);
      }
    });
  });
  tail.shares.store(tail_.shares + first_row);
  tail.coherent.store(tail_.coherent + first_row);
  tail.variance.store(tail_.variance + first_row);
}

void Screen::Part::recompute(Matrix<float> logits, Matrix<float> weights, Index first_row) const {
  Dots dots;
  Index classes[Dots::kCount], rows[Dots::kCount];
  int waiting = 0;
  const auto finish = [&] {
    for (int i = waiting; i < Dots::kCount; ++i) {
      dots.left[i] = dots.left[0];
      dots.right[i] = dots.right[0];
    }
    const auto products = dots.of_length(weights.columns);
    for (int i = 0; i < waiting; ++i) {
      const V logit = logits.row(classes[i])[rows[i]] = products[i] + bias_[classes[i]];
      const V y =
          screen_.softmax_.softcap ? screen_.exponent<true>(logit) : screen_.exponent<false>(logit);
      tail_.shares[rows[i]] += rough_exp(y - screen_.rows_.log_bound[rows[i]])[0];
    }
    waiting = 0;
  };
  marks_.for_each(logits.rows, [&](Index k, Index lane) FL_ALWAYS {
    classes[waiting] = k;
    rows[waiting] = first_row + lane;
    dots.left[waiting] = weights.row(k);
    dots.right[waiting] = screen_.hidden_.row(first_row + lane);
    if (++waiting == Dots::kCount) finish();
  });
  if (waiting) finish();
}

}  // namespace fusedloss
#endif
