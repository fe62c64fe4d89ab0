// Marks lanes of many registers with no branch, and then lists them.
#pragma once

#include <algorithm>
#include <bit>

#include "kernels/memory/scratch.hpp"
#include "kernels/simd/integers.hpp"

#ifdef FL_INTEGER_DOTS
namespace fusedloss {

class Marks {
  static constexpr Index W = kLanes<float>;
  using Bits = std::conditional_t<W == 16, std::uint16_t, std::uint8_t>;

 public:
  Marks(Scratch& scratch, Index registers) : bits_(scratch.take<Bits>(registers + 8)) {}

  FL_INLINE void set(Index place, Mask<float> marked) const { bits_[place] = bits_of(marked); }

  // Calls use(place, lane) for each mark in the first `registers`.
  template <class Use>
  FL_INLINE void for_each(Index registers, const Use& use) const {
    each_word(registers, [&](Index first, std::uint64_t word) FL_ALWAYS {
      for (; word; word &= word - 1)
        use(first + std::countr_zero(word) / W, std::countr_zero(word) % W);
    });
  }

  Index count(Index registers) const {
    Index count = 0;
    each_word(registers, [&](Index, std::uint64_t word) { count += std::popcount(word); });
    return count;
  }

 private:
  template <class Use>
  FL_INLINE void each_word(Index registers, const Use& use) const {
    std::fill_n(bits_ + registers, 8, 0);
    for (Index first = 0; first < registers; first += 64 / W) {
      std::uint64_t word;
      __builtin_memcpy(&word, bits_ + first, sizeof word);
      use(first, word);
    }
  }

  Bits* const bits_;
};

}  // namespace fusedloss
#endif
