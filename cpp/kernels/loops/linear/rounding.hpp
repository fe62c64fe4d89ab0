// Rounds vectors of floats to the small integers that product.hpp multiplies.
//
// Each number is moved by a pseudo-random part of a unit before it is rounded. So the errors of
// equal vectors are independent and average out, and each has a variance of a sixth of a unit
// squared. A seed decides the noise, and nothing else does.
#pragma once

#include <array>
#include <cmath>

#include "kernels/loops/linear/product.hpp"
#include "kernels/loops/rows/sweep.hpp"
#include "kernels/memory/scratch.hpp"
#include "kernels/simd/integers.hpp"

#ifdef FL_INTEGER_DOTS
namespace fusedloss {

constexpr double kErrorPerUnit = 0.408;  // the root of a sixth

// The finaliser of MurmurHash3.
constexpr std::uint32_t scrambled(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

constexpr Index kNoiseStarts = 2048;
inline constexpr auto kNoise = [] {
  std::array<float, kNoiseStarts + 4 * kSlabWords> noise{};
  for (std::size_t i = 0; i < noise.size(); ++i)
    noise[i] = ((scrambled(i + 1) >> 16) + 0.5) / 65536 - 0.5;
  return noise;
}();

// A slab of a vector is scaled until an element is as large as Code allows, or its Euclidean norm
// is `most_norm`. No sum can overflow if the product of the two sides' norms is under 2^31.
template <class Code>
class Rounding {
  using V = Vec<float>;
  static constexpr Index W = kLanes<float>, kBits = 8 * sizeof(Code);
  // A register of words holds this many registers of numbers, the first in its lowest bits.
  static constexpr Index kPerWord = 4 / sizeof(Code), kGroup = kPerWord * W;
  static constexpr Index kSlab = kSlabWords * kPerWord;
  static constexpr double kMostElement = (1 << (kBits - 1)) - 1.6;
  // Lines of bytes are made unsigned by this, and the panels' starts take it out again.
  static constexpr int kShift = sizeof(Code) == 1 ? 128 : 0;

 public:
  explicit Rounding(double most_norm) : per_norm_(1 / most_norm) {}

  static Index words_for(Index length) { return ceil_div(length, kGroup) * W; }
  static Index slots_for(Index count, Index length) {
    return ceil_div(length, kSlab) * round_up(count, kPanel<Code>);
  }

  struct Sizes {
    V norms, units;  // of each vector, and the largest of its slabs'
  };

  // Rounds at most a register's worth of rows, which are the vectors of `lines` from `first` on.
  Sizes round_rows(Matrix<float> matrix, const Factor<Code>& lines, Index first,
                   std::uint32_t seed) const {
    V all_squares = 0, largest_units = 0;
    for (Index column = 0; column < matrix.columns; column += kSlab) {
      const Matrix<float> slab = matrix.some_columns(piece(column, kSlab, matrix.columns));
      V squares[W], largest[W];
      for (Index r = 0; r < slab.rows; ++r) {
        V sum = 0, top = 0;
        for_each_place<float>(slab.columns, [&](auto place) FL_ALWAYS {
          const V x = place.load(slab.row(r));
          sum = fma(x, x, sum);
          top = max(abs(x), top);
        });
        squares[r] = sum;
        largest[r] = top;
      }
      // Many rows share each run of noise, so their units are made to differ too.
      seed = scrambled(seed + 1);
      const V sums = join_lanes<Sum>(squares, slab.rows);
      const V stretch = fma(V::load(kNoise.data() + seed % kNoiseStarts), 0.016, 1.008);
      const V units = unit_for(sums, join_lanes<Max>(largest, slab.rows)) * stretch;
      units.store(lines.units + lines.slot(column / kSlab, first));
      all_squares += sums;
      largest_units = max(units, largest_units);

      float scales[W];
      (1 / units).store(scales);
      for (Index r = 0; r < slab.rows; ++r) {
        const float* const noise = kNoise.data() + scrambled(seed + r) % kNoiseStarts;
        round_line(slab.row(r), slab.columns, scales[r], noise,
                   lines.data + (first + r) * lines.vector_step + column / kPerWord);
      }
    }
    return {sqrt(all_squares), largest_units};
  }

  // Finds the units of a matrix's columns, which are the vectors of `factor` from `first` on.
  void measure_columns(Matrix<float> matrix, const Factor<Code>& factor, Index first = 0) const {
    for (Index row = 0; row < matrix.rows; row += kSlab) {
      const Matrix<float> slab = matrix.some_rows(piece(row, kSlab, matrix.rows));
      float* const units = factor.units + factor.slot(row / kSlab, first);
      for_each_place<float>(matrix.columns, [&](auto place) FL_ALWAYS {
        V squares[2] = {0, 0}, largest = 0;
        for (Index r = 0; r < slab.rows; ++r) {
          const V x = place.load(slab.row(r));
          squares[0] = std::exchange(squares[1], fma(x, x, squares[0]));
          largest = max(abs(x), largest);
        }
        unit_for(squares[0] + squares[1], largest).store(units + place.first);
      });
    }
  }

  // Rounds them, after that.
  static void round_columns(Matrix<float> matrix, const Factor<Code>& factor, Index first,
                            std::uint32_t seed) {
    for (Index row = 0; row < matrix.rows; row += kSlab) {
      const Matrix<float> slab = matrix.some_rows(piece(row, kSlab, matrix.rows));
      seed = scrambled(seed + 1);
      const float* const noise = kNoise.data() + seed % kNoiseStarts;
      for_each_place<float>(matrix.columns, [&](auto place) FL_ALWAYS {
        const Index slot = factor.slot(row / kSlab, first + place.first), step = factor.word_step;
        const V scale = 1 / V::load(factor.units + slot);
        std::uint32_t* to = factor.at(first + place.first, row / kPerWord);
        Words total = {};
        for (Index group = 0; group < slab.rows; group += kGroup) {
          either(group + kGroup <= slab.rows, [&](auto is_whole) FL_ALWAYS {
            for (Index r = group; r < group + W; ++r, to += step) {
              const Words words = joined([&](Index i) FL_ALWAYS {
                const Index at = r + i * W;
                if (!is_whole && at >= slab.rows) return Words{};
                return rounded_bits(fma(place.load(slab.row(at)), scale, noise[at]));
              });
              store_words(words, to);
              if constexpr (kShift) total = add_dots<Code>(Words{} + 0x80808080, words, total);
            }
          });
        }
        if constexpr (kShift) store_words(-total, factor.starts + slot);
      });
    }
  }

 private:
  static FL_INLINE V load_up_to(const float* line, Index first, Index length) {
    return first < length ? V::load(line + first, std::min(W, length - first), 0) : 0;
  }

  static FL_INLINE void round_line(const float* line, Index length, V scale, const float* noise,
                                   std::uint32_t* to) {
    const auto round_group = [&](Index j, const auto& load) FL_ALWAYS {
      const auto rounded = [&](Index i) FL_ALWAYS {
        return rounded_bits(fma(load(j + i * W), scale, V::load(noise + j + i * W)), kShift);
      };
      store_words(joined(rounded), to + j / kPerWord);
    };
    Index j = 0;
    for (; j + kGroup <= length; j += kGroup)
      round_group(j, [&](Index at) FL_ALWAYS { return V::load(line + at); });
    if (j < length)
      round_group(j, [&](Index at) FL_ALWAYS { return load_up_to(line, at, length); });
  }

  // The floor stands for squares that have underflowed. A NaN or an inf comes through.
  FL_INLINE V unit_for(V squares, V largest) const {
    return max(sqrt(squares + 1e-35) * per_norm_, largest * (1 / kMostElement));
  }

  template <class Rounded>
  static FL_INLINE Words joined(const Rounded& rounded) {
    Words words = rounded(kPerWord - 1) << (32 - kBits);
    for_each_constant<kPerWord - 1>(
        [&](auto i) FL_ALWAYS { words |= (rounded(i) & ((1u << kBits) - 1)) << (i * kBits); });
    return words;
  }

  const float per_norm_;
};

// Room for at most so many vectors of at most such a length, in either kind of integer.
class RoundedRoom {
  using Widest = Rounding<std::int16_t>;

 public:
  RoundedRoom(Scratch& scratch, Index count, Index length) {
    // Rows get an odd number of cache lines, so that they do not share the cache's sets.
    const Index words =
        (round_up(count, kPanel<float>) + kPadding) * (Widest::words_for(length) + kPadding);
    const Index slots = Widest::slots_for(count, length);
    data_ = scratch.take<std::uint32_t>(words + slots);
    starts_ = data_ + words;
    units_ = scratch.take<float>(slots);
  }

  template <class Code>
  Factor<Code> panels(Index count, Index length) const {
    return with_units(Factor<Code>::in_panels(data_, count, Rounding<Code>::words_for(length)));
  }
  template <class Code>
  Factor<Code> rows(Index count, Index length) const {
    const Index words = Rounding<Code>::words_for(length);
    return with_units(Factor<Code>::of_rows({data_, count, words, words | kPadding}));
  }
  template <class Code>
  Factor<Code> columns(Index count, Index length) const {
    const Index words = Rounding<Code>::words_for(length),
                pitch = round_up(count, kPadding) | kPadding;
    return with_units(Factor<Code>::of_columns({data_, words, count, pitch}));
  }

 private:
  static constexpr Index kPadding = 16;

  template <class Code>
  Factor<Code> with_units(Factor<Code> factor) const {
    factor.units = units_;
    factor.starts = starts_;
    return factor;
  }

  std::uint32_t *data_, *starts_;
  float* units_;
};

}  // namespace fusedloss
#endif
