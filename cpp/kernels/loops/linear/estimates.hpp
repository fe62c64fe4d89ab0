// A block's logits from integer products, each with the size of its error.
#pragma once

#include "kernels/loops/linear/centring.hpp"
#include "kernels/loops/linear/rounding.hpp"
#include "kernels/memory/transpose.hpp"

#ifdef FL_INTEGER_DOTS
namespace fusedloss {

// The error in a hidden row is in all of its logits, and that in a row of the weight only in one.
// So the hidden rows get the larger share of the 31 bits.
constexpr double kHiddenNorm = 106'000, kWeightNorm = 20'000;

// Calls use(Code{}).
template <class Use>
FL_INLINE void with_code(bool in_bytes, const Use& use) {
  in_bytes ? use(std::int8_t{}) : use(std::int16_t{});
}

// The block's rows, centred and measured, for every task to round.
class CentredRows {
 public:
  // A logit's error is the sum of two: from rounding its row, row_unit x the class's norm, and from
  // rounding its class, row_norm x the class's unit. Both are standard deviations.
  float *terms, *row_units, *row_norms;

  CentredRows(const Layer& layer, bool in_bytes, Index capacity, Scratch& scratch)
      : centring(layer, scratch),
        in_bytes(in_bytes),
        depth_(layer.depth),
        memory_(scratch.take<float>(Factor<float>::panels_size(capacity, depth_))),
        units_(scratch.take<float>(Rounding<std::int16_t>::slots_for(capacity, depth_))) {
    const Index pitch = round_up(capacity, kPanel<float>);
    terms = scratch.take<float>(3 * pitch);
    row_units = terms + pitch;
    row_norms = row_units + pitch;
  }

  void begin(Matrix<float> hidden) {
    count = hidden.rows;
    centring.fit(hidden);
  }

  // The panel of rows that starts at `first`, after begin().
  void prepare(Matrix<float> hidden, Index first, Shelf& shelf) const {
    Scratch scratch(shelf);
    const Matrix<float> panel = centred().panel(first);
    const Matrix<float> rows = {scratch.take<float>(kPanel<float> * depth_), panel.columns, depth_,
                                depth_};
    for (float* array : {terms, row_units, row_norms}) std::fill_n(array + first, kPanel<float>, 0);
    for (Index r = 0; r < rows.rows; ++r) {
      terms[first + r] = centring.centre_hidden(hidden.row(first + r), rows.row(r));
      row_norms[first + r] = kErrorPerUnit * std::sqrt(sum_of_squares(rows.row(r), depth_));
    }
    transpose(rows.data, rows.pitch, rows.rows, depth_, panel.data, panel.pitch);
    with_code(in_bytes, [&]<class Code>(Code) {
      const Factor<Code> codes =
          with_units(Factor<Code>::in_panels(nullptr, count, Rounding<Code>::words_for(depth_)));
      Rounding<Code>(kHiddenNorm).measure_columns(panel, codes, first);
      for (Index slab = 0; slab < codes.slabs(); ++slab) {
        for (Index r = first; r < first + rows.rows; ++r) {
          row_units[r] = std::max<float>(kErrorPerUnit * units_[codes.slot(slab, r)], row_units[r]);
        }
      }
    });
  }

  Factor<float> centred() const { return Factor<float>::in_panels(memory_, count, depth_); }

  template <class Code>
  Factor<Code> with_units(Factor<Code> factor) const {
    factor.units = units_;
    return factor;
  }

  Centring centring;
  const bool in_bytes;
  Index count = 0;

 private:
  const Index depth_;
  float *const memory_, *const units_;
};

// One task's estimates. It rounds the rows for itself, so its errors are independent of the
// others'.
class Estimates {
  using V = Vec<float>;
  static constexpr Index W = kLanes<float>;

 public:
  float *class_norms, *class_units;  // of the last tile

  Estimates(const CentredRows& rows, Index width, std::uint32_t seed, Scratch& scratch)
      : rows_(rows),
        depth_(rows.centred().words),
        hidden_codes_(scratch, rows.count, depth_),
        weight_codes_(scratch, width, depth_) {
    const Index pitch = round_up(depth_, W), classes = round_up(width, W);
    centred_ = {scratch.take<float>(W * pitch + 2 * classes), W, depth_, pitch};
    class_norms = centred_.row(W);
    class_units = class_norms + classes;
    with_code(rows.in_bytes, [&]<class Code>(Code) {
      for (Index first = 0; first < rows.count; first += kPanel<float>) {
        Rounding<Code>::round_columns(rows.centred().panel(first), panels<Code>(), first, seed);
      }
    });
  }

  // `logits` has a row for each row of `weights`. The first of those has this seed.
  void fill(Matrix<float> logits, Matrix<float> weights, const float* bias, std::uint32_t seed,
            Upcoming upcoming) const {
    with_code(rows_.in_bytes, [&]<class Code>(Code) {
      const Factor<Code> lines = weight_codes_.rows<Code>(weights.rows, depth_);
      const Rounding<Code> rounding(kWeightNorm);
      const float* const row_terms = rows_.terms;
      for (Index first = 0; first < weights.rows; first += W) {
        const Range some = piece(first, W, weights.rows);
        for (Index k = first; k < some.end(); ++k) {
          const V term =
              bias[k] + rows_.centring.centre_weight(weights.row(k), centred_.row(k - first));
          float* const line = logits.row(k);
          for (Index r = 0; r < logits.columns; r += W)
            (V::load(row_terms + r) + term).store(line + r);
        }
        const auto sizes =
            rounding.round_rows(centred_.some_rows({0, some.count}), lines, first, ~(seed + first));
        sizes.norms.store(class_norms + first);
        sizes.units.store(class_units + first);
      }
      add_product(logits, lines, panels<Code>(), upcoming);
    });
  }

 private:
  template <class Code>
  Factor<Code> panels() const {
    return rows_.with_units(hidden_codes_.panels<Code>(rows_.count, depth_));
  }

  const CentredRows& rows_;
  const Index depth_;
  const RoundedRoom hidden_codes_, weight_codes_;
  Matrix<float> centred_;  // a few rows of the weight
};

}  // namespace fusedloss
#endif
