// The memory's limit: reads some arrays and writes others, with next to no arithmetic.
#include <omp.h>

#include <algorithm>
#include <cstdint>
#include <span>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace {

constexpr int kMostArrays = 16;

struct alignas(64) Line {
  std::uint64_t words[8];
};

struct Array {
  Line* lines;
  long count;
};

// No one way is the fastest on every CPU and at every size.
struct Way {
  long piece;  // lines of the longest array between turns to the next array
  long prefetches;
  long bypasses;  // whether stores go past the cache
};

template <bool kBypasses>
constexpr auto fill = [](Line& line) {
#ifdef __x86_64__
  if (kBypasses) {
    __m128i* const parts = reinterpret_cast<__m128i*>(&line);
    for (int i = 0; i < 4; ++i) _mm_stream_si128(parts + i, _mm_set1_epi64x(1));
    return;
  }
#endif
  std::ranges::fill(line.words, 1);
};

// Steps [first, end) of `steps`. Each step takes the same share of every array.
template <bool kPrefetches, bool kBypasses>
std::uint64_t pass(std::span<const Array> arrays, int reads, long first, long end, long steps) {
  constexpr int kAhead = 32, kFraction = 24;  // lines, and bits after the point
  const int count = arrays.size();
  long stride[kMostArrays];
  Line* lines[kMostArrays];
  for (int k = 0; k < count; ++k) {
    stride[k] = (arrays[k].count << kFraction) / steps;
    lines[k] = arrays[k].lines;
  }
  const auto each_line = [&](int k, long step, const auto& use) {
    const long last = (step + 1) * stride[k] >> kFraction;
    for (long i = step * stride[k] >> kFraction; i < last; ++i) {
      if (kPrefetches && (k < reads || !kBypasses)) __builtin_prefetch(lines[k] + i + kAhead);
      use(lines[k][i]);
    }
  };
  std::uint64_t seen = 0;
  for (long step = first; step < end; ++step) {
    for (int k = 0; k < reads; ++k) {
      each_line(k, step, [&](const Line& line) { seen ^= line.words[0]; });  // fetches all of it
    }
    for (int k = reads; k < count; ++k) each_line(k, step, fill<kBypasses>);
  }
  return seen;
}

}  // namespace

// `arrays` has those to read and then those to write.
extern "C" std::uint64_t stream(const Array* arrays, int reads, int writes, const Way* way,
                                int threads) {
  const std::span all(arrays, reads + writes);
  const long longest = std::ranges::max(all, {}, &Array::count).count;
  const long steps = std::max<long>(longest / way->piece, threads);
  const auto run = way->prefetches ? (way->bypasses ? pass<true, true> : pass<true, false>)
                                   : (way->bypasses ? pass<false, true> : pass<false, false>);
  std::uint64_t seen = 0;
#pragma omp parallel num_threads(threads) reduction(^ : seen) if (longest > 1024)
  {
    const long part = omp_get_thread_num(), parts = omp_get_num_threads();
    seen ^= run(all, reads, steps * part / parts, steps * (part + 1) / parts, steps);
  }
  return seen;
}
