// The two backward products of a screened block, in 16-bit integers.
//
// A softmax's gradient has a few large entries in a row. Those are taken out and multiplied one by
// one in float. The rest is so small a part of the row's norm that its rounding to integers costs
// less than float's own errors do.
#pragma once

#include "kernels/loops/linear/backward.hpp"
#include "kernels/loops/linear/marks.hpp"
#include "kernels/loops/linear/rounding.hpp"

namespace fusedloss {

// It exists only for float, and where there are integer dot products.
template <class T>
class SplitGradient {};

#ifdef FL_INTEGER_DOTS
template <>
class SplitGradient<float> {
  using Code = std::int16_t;
  using V = Vec<float>;
  static constexpr Index W = kLanes<float>;
  // An entry costs about eight times as much alone, so a tile with more of them is left to float.
  static constexpr double kMostLarge = 0.1;
  // A vector sets the unit of its whole slab. So integers are only for vectors whose mean square is
  // at most this many times that of the ones that count.
  static constexpr double kMostUneven = 9;
  // Under this norm, the squares of a vector's small elements underflow.
  static constexpr double kLeastNorm = 1e-11;

 public:
  SplitGradient(const Layer& layer, Matrix<float> hidden, Leeway leeway, Scratch& scratch)
      : layer_(layer),
        hidden_(hidden),
        thresholds_(scratch.take<float>(round_up(hidden.rows, W))),
        hidden_codes_(RoundedRoom(scratch, hidden.columns, hidden.rows)
                          .panels<Code>(hidden.columns, hidden.rows)),
        usual_weight_(median_square_of_weights(scratch.shelf())),
        suits_(usual_weight_ > kLeastNorm * kLeastNorm && is_even(hidden, leeway.squares)) {
    for (Index r = 0; r < hidden.rows; ++r) {
      // With entries below a share s of the norm, the relative error is about 7e-5 sqrt(s).
      const float norm = std::sqrt(leeway.squares[r]), tolerance = leeway.tolerances[r];
      const float share = std::min(2.4e7 * tolerance * tolerance, 3e-4);
      thresholds_[r] = norm > kLeastNorm && norm < kInf ? share * norm : 0;
    }
    round_columns(hidden, hidden_codes_, 0);
  }

  // Adds a tile's share to the gradients that have data, or returns false and leaves it to float.
  // It overwrites the tile.
  bool add(const LogitTile<float>& tile, Matrix<float> by_weight, Matrix<float> by_hidden,
           Shelf& shelf) const {
    if (!suits_) return false;
    const Matrix<float> grads = tile.matrix;
    const Index registers = ceil_div(grads.columns, W), depth = layer_.depth;
    Scratch scratch(shelf);
    const Marks marks(scratch, grads.rows * registers);
    mark_large(grads, marks);
    const Index count = marks.count(grads.rows * registers);
    if (count > kMostLarge * grads.rows * grads.columns) return false;

    Matrix<float> weights = {};
    if (by_hidden.data) {
      float* const buffer = scratch.take<float>(layer_.room_for_weights<float>(grads.rows));
      weights = layer_.weights_of(tile.classes, buffer);
      if (!(mean_square(weights) <= kMostUneven * usual_weight_)) return false;
    }
    marks.for_each(grads.rows * registers, [&](Index place, Index lane) {
      const Index k = place / registers, r = place % registers * W + lane;
      const float grad = std::exchange(grads.row(k)[r], 0);
      if (by_weight.data) add_multiple(by_weight.row(k), grad, hidden_.row(r));
      if (by_hidden.data) add_multiple(by_hidden.row(r), grad, weights.row(k));
    });

    const std::uint32_t seed = tile.classes.first;
    if (by_hidden.data) {
      Scratch own(shelf);
      const auto lanes = RoundedRoom(own, depth, grads.rows).panels<Code>(depth, grads.rows);
      const auto lines =
          RoundedRoom(own, grads.columns, grads.rows).columns<Code>(grads.columns, grads.rows);
      round_columns(weights, lanes, seed + 1);
      round_columns(grads, lines, seed + 2);
      add_product(by_hidden, lines, lanes, layer_.weights_after(tile.classes));
    }
    if (by_weight.data) {
      const auto lines =
          RoundedRoom(scratch, grads.rows, grads.columns).rows<Code>(grads.rows, grads.columns);
      for (Index k = 0; k < grads.rows; k += W) {
        rounding_.round_rows(grads.some_rows(piece(k, W, grads.rows)), lines, k, seed + k);
      }
      const auto* const next = reinterpret_cast<const char*>(grads.row(grads.rows));
      add_product(by_weight, lines, hidden_codes_,
                  {next, grads.rows * grads.pitch * Index{sizeof(float)}});
    }
    return true;
  }

 private:
  void mark_large(Matrix<float> grads, const Marks& marks) const {
    const float* const thresholds = thresholds_;
    for (Index k = 0, next = 0; k < grads.rows; ++k) {
      for_each_place<float>(grads.columns, [&](auto place) FL_ALWAYS {
        marks.set(next++, !(abs(place.load(grads.row(k))) <= place.load(thresholds)));
      });
    }
  }

  void add_multiple(float* sum, V factor, const float* line) const {
    for_each_place<float>(layer_.depth, [&](auto place) FL_ALWAYS {
      place.store(sum, fma(factor, place.load(line), place.load(sum)));
    });
  }

  void round_columns(Matrix<float> matrix, const Factor<Code>& factor, std::uint32_t seed) const {
    rounding_.measure_columns(matrix, factor);
    rounding_.round_columns(matrix, factor, 0, seed);
  }

  static double mean_square(Matrix<float> matrix) {
    double sum = 0;
    for (Index r = 0; r < matrix.rows; ++r) sum += sum_of_squares(matrix.row(r), matrix.columns);
    return sum / matrix.rows;
  }

  // Of a sample of the rows. A NaN counts as huge.
  double median_square_of_weights(Shelf& shelf) const {
    constexpr Index kSample = 31;
    Scratch scratch(shelf);
    float* const buffer = scratch.take<float>(layer_.depth);
    double squares[kSample];
    for (Index i = 0; i < kSample; ++i) {
      const double square =
          mean_square(layer_.weights_of({i * layer_.classes / kSample, 1}, buffer));
      squares[i] = square < 1e30 ? square : 1e30;
    }
    std::nth_element(squares, squares + kSample / 2, squares + kSample);
    return squares[kSample / 2];
  }

  // A row counts by the size of its gradient.
  static bool is_even(Matrix<float> hidden, const float* grad_squares) {
    double plain = 0, counted = 0, counts = 0;
    for (Index r = 0; r < hidden.rows; ++r) {
      const double square = sum_of_squares(hidden.row(r), hidden.columns);
      plain += square / hidden.rows;
      counted += square * grad_squares[r];
      counts += grad_squares[r];
    }
    return plain > kLeastNorm * kLeastNorm && plain < 1e30 &&
           plain * counts <= kMostUneven * counted;
  }

  const Layer& layer_;
  const Rounding<Code> rounding_{46'000};
  const Matrix<float> hidden_;
  float* const thresholds_;  // an entry above its row's is large
  const Factor<Code> hidden_codes_;
  const double usual_weight_;
  const bool suits_;
};
#endif

}  // namespace fusedloss
