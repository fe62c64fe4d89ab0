// The memory's limit: reads some arrays and writes others, with next to no arithmetic.
#include <omp.h>

#include <cstdint>
#include <initializer_list>

namespace {

using Word = std::uint32_t;

template <int kReads, int kWrites>
Word pass(Word* const* arrays, long first, long end) {
  Word* a[kReads + kWrites];
  for (int k = 0; k < kReads + kWrites; ++k) a[k] = arrays[k];
  Word all = 0;
#pragma omp simd reduction(^ : all)
  for (long i = first; i < end; ++i) {
    Word x = 0;
    for (int k = 0; k < kReads; ++k) x ^= a[k][i];
    for (int k = 0; k < kWrites; ++k) a[kReads + k][i] = x;
    all ^= x;
  }
  return all;
}

template <int kReads>
constexpr decltype(&pass<1, 0>) kPasses[] = {pass<kReads, 0>, pass<kReads, 1>, pass<kReads, 2>,
                                             pass<kReads, 3>};

}  // namespace

// `arrays` has up to 5 to read and then up to 3 to write, each of `words`. `side` is read too.
extern "C" Word stream(Word* const* arrays, int reads, int writes, long words, Word* side,
                       long side_words, int threads) {
  const auto passes = {kPasses<1>, kPasses<2>, kPasses<3>, kPasses<4>, kPasses<5>};
  Word all = 0;
#pragma omp parallel num_threads(threads) reduction(^ : all) if (words > 16384)
  {
    const long part = omp_get_thread_num(), parts = omp_get_num_threads();
    all ^=
        passes.begin()[reads - 1][writes](arrays, words * part / parts, words * (part + 1) / parts);
    all ^= pass<1, 0>(&side, side_words * part / parts, side_words * (part + 1) / parts);
  }
  return all;
}
