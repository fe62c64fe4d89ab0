// The matrix product, on the calling thread, in floating point or in small integers.
//
// A `Code` is float, double, int16_t or int8_t. The sums go through the inner dimension a slab at a
// time, and in integers each slab of each vector has a unit of its own. Every element of the result
// takes the same steps, so equal vectors give equal bits.
#pragma once

#include <cstdint>

#include "kernels/loops/linear/matrix.hpp"

namespace fusedloss {

template <class Code>
constexpr bool kIsInteger = std::is_integral_v<Code>;
template <class Code>
using NumberOf = std::conditional_t<kIsInteger<Code>, float, Code>;
// What one lane holds.
template <class Code>
using WordOf = std::conditional_t<kIsInteger<Code>, std::uint32_t, Code>;

// The vectors that lie in the lanes of a few registers at once.
template <class Code>
constexpr Index kPanel = kLanes<NumberOf<Code>> * (isa::kRegisterFile / 8);
// The words of a slab. That of a panel stays in the first-level cache.
constexpr Index kSlabWords = 96;

// One side of a product: `count` vectors of `words` words each.
template <class Code>
struct Factor {
  using Word = WordOf<Code>;
  Word* data;
  Index count, words;
  Index vector_step, word_step, panel_step;
  // For integers, by slab and vector: the number that 1 stands for, and what a sum starts from.
  float* units = nullptr;
  std::uint32_t* starts = nullptr;

  static Index panels_size(Index count, Index words) {
    return round_up(count, kPanel<Code>) * words;
  }
  static Factor in_panels(Word* data, Index count, Index words) {
    return {data, count, words, 1, kPanel<Code>, kPanel<Code> * words};
  }
  static Factor of_rows(Matrix<Word> m) {
    return {m.data, m.rows, m.columns, m.pitch, 1, kPanel<Code> * m.pitch};
  }
  static Factor of_columns(Matrix<Word> m) {
    return {m.data, m.columns, m.rows, 1, m.pitch, kPanel<Code>};
  }

  Word* at(Index vector, Index word) const {
    return data + vector / kPanel<Code> * panel_step + vector % kPanel<Code> * vector_step +
           word * word_step;
  }
  // The panel that starts at this vector, with a row for each word.
  Matrix<Word> panel(Index first) const {
    return {at(first, 0), words, std::min(kPanel<Code>, count - first), word_step};
  }
  Index slabs() const { return ceil_div(words, kSlabWords); }
  // Where a vector's unit and start are.
  Index slot(Index slab, Index vector) const {
    return slab * round_up(count, kPanel<Code>) + vector;
  }
};

// Memory that will be read next, and is fetched while a product is bound by arithmetic.
struct Upcoming {
  const char* data = nullptr;
  Index bytes = 0;
};

// sum[i][j] += (vector i of `lines`) . (vector j of `panels`). The first is read where it lies. The
// second is in panels, and holds numbers to the end of its last register.
template <class Code>
void add_product(Matrix<NumberOf<Code>> sum, const Factor<Code>& lines, const Factor<Code>& panels,
                 Upcoming upcoming = {});

}  // namespace fusedloss
