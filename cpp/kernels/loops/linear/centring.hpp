// Makes a layer's two factors small and alike before they are rounded to integers.
//
// For any vectors a and b, and any column scales c,
//   h . w = ((h - a) / c) . ((w - b) c) + a . (w - b) + h . b.
// Only the first term is rounded. With a and b the means, and c the fourth root of the ratio of the
// variances, its errors are up to 50 times smaller for a language model. Samples give all three.
#pragma once

#include "kernels/loops/linear/layer.hpp"

namespace fusedloss {

class Centring {
  using V = Vec<float>;
  static constexpr Index kSample = 64;

 public:
  Centring(const Layer& layer, Scratch& scratch)
      : depth_(layer.depth), hidden_(scratch, depth_), weight_(scratch, depth_) {
    Scratch own(scratch.shelf());
    const Matrix<float> sample = {own.take<float>(kSample * depth_), kSample, depth_, depth_};
    for (Index i = 0; i < kSample; ++i) {
      const Range one = {(2 * i + 1) * layer.classes / (2 * kSample), 1};
      read(grid_of(layer.weight, one, {0, depth_}), sample.row(i), depth_);
    }
    weight_.measure(sample);
  }

  void fit(Matrix<float> hidden) {
    const Index step = ceil_div(hidden.rows, kSample);
    hidden_.measure({hidden.data, ceil_div(hidden.rows, step), depth_, hidden.pitch * step});
    for_each_place<float>(depth_, [&](auto place) {
      const V scale = sqrt(place.load(hidden_.spread) / place.load(weight_.spread));
      place.store(weight_.scale, scale);
      place.store(hidden_.scale, 1 / scale);
    });
  }

  // Each writes its factor of the first term, and gives its own term. That of a row is in every one
  // of its logits, so its error would not average out.
  double centre_hidden(const float* row, float* to) const {
    Wide<float> term = 0;
    for_each_place<float>(depth_, [&](auto place) FL_ALWAYS {
      place.store(to, (place.load(row) - place.load(hidden_.mean)) * place.load(hidden_.scale));
      term = fma(widen(place.load(row)), widen(place.load(weight_.mean)), term);
    });
    return sum_lanes(term);
  }

  float centre_weight(const float* row, float* to) const {
    const float *const mean = weight_.mean, *const scale = weight_.scale,
                       *const other = hidden_.mean;
    V terms[2] = {0, 0};
    for_each_place<float>(depth_, [&](auto place) FL_ALWAYS {
      const V centred = place.load(row) - place.load(mean);
      place.store(to, centred * place.load(scale));
      terms[0] = std::exchange(terms[1], fma(centred, place.load(other), terms[0]));
    });
    return sum_lanes(terms[0] + terms[1]);
  }

 private:
  struct Columns {
    float *mean, *spread, *scale;

    Columns(Scratch& scratch, Index depth) {
      const Index pitch = round_up(depth, 16);
      mean = scratch.take<float>(3 * pitch);
      spread = mean + pitch;
      scale = spread + pitch;
    }

    // A column may be constant in the sample alone, so its spread has a floor.
    void measure(Matrix<float> sample) {
      V all = 0;
      for_each_place<float>(sample.columns, [&](auto place) {
        V sum = 0, squares = 0;
        for (Index r = 0; r < sample.rows; ++r) sum += place.load(sample.row(r));
        const V centre = sum / sample.rows;
        for (Index r = 0; r < sample.rows; ++r) {
          const V deviation = place.load(sample.row(r)) - centre;
          squares = fma(deviation, deviation, squares);
        }
        place.store(mean, centre);
        place.store(spread, squares / sample.rows);
        all += squares / sample.rows;
      });
      const V floor = 1e-4 * sum_lanes(all) / sample.columns + 1e-24;
      for_each_place<float>(sample.columns, [&](auto place) {
        place.store(spread, sqrt(place.load(spread) + floor));
      });
    }
  };

  const Index depth_;
  Columns hidden_, weight_;
};

}  // namespace fusedloss
