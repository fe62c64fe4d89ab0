// The two products of a block with a few vectors. A block is lines of S that lie in memory, and the
// arithmetic is in T. Where the lines are X's rows, `dots` goes forward and `blends` goes back.
// Where they are its columns, it is the other way round.
#pragma once

#include <algorithm>

#include "kernels/simd/vec.hpp"

namespace fusedloss {

template <class S>
struct Lines {
  const S* data;
  Index count, length, pitch;
};

// Every array of T here has room for whole vectors of this many lanes, and holds 0 past its length.
constexpr Index kLinePadding = 16;

// Fetches the next block while this one is worked on, so that the memory never rests.
class Prefetcher {
 public:
  Prefetcher() = default;
  // The block in hand will be read `sweeps` times.
  template <class S>
  Prefetcher(Lines<S> next, int sweeps)
      : line_(reinterpret_cast<const char*>(next.data)),
        lines_(next.count),
        length_(next.length * sizeof(S)),
        pitch_(next.pitch * sizeof(S)),
        price_(64 * sweeps) {
    if (length_ == pitch_) length_ *= std::exchange(lines_, std::min<Index>(lines_, 1));
  }

  FL_INLINE void after_reading(int bytes) {
    for (credit_ += bytes; credit_ >= price_ && lines_ > 0; credit_ -= price_) {
      __builtin_prefetch(line_ + at_, 0, 2);
      if ((at_ += 64) < length_) continue;
      at_ = 0;
      line_ += pitch_;
      --lines_;
    }
  }

 private:
  const char* line_ = nullptr;
  Index lines_ = 0, length_ = 0, pitch_ = 0, price_ = 64, at_ = 0, credit_ = 0;
};

template <class S, class T>
class LineProducts {
  using V = std::conditional_t<std::is_same_v<S, T>, Vec<T>, Wide<S>>;
  static constexpr int W = kLanes<S>, kLines = 4;
  static_assert(kLinePadding % W == 0);

 public:
  // results[p][i] = (line i) . (vector p). It may write up to three results too many.
  static void dots(Lines<S> x, Lines<T> vectors, T* results, Index pitch, Prefetcher& ahead) {
    in_groups(vectors.count, [&](Index p, auto count) {
      some_dots<count>(x, vectors.data + p * vectors.pitch, vectors.pitch, results + p * pitch,
                       pitch, ahead);
    });
  }

  // Factor i of blend p is at data[p * blend_step + i * line_step].
  struct Factors {
    const T* data;
    Index blends, blend_step, line_step;
  };

  // results[p] = the sum over i of factor(p, i) (line i).
  static void blends(Lines<S> x, Factors factors, T* results, Index pitch, Prefetcher& ahead) {
    in_groups(factors.blends, [&](Index p, auto count) {
      Factors some = factors;
      some.data += p * factors.blend_step;
      constexpr int kMost = count > 2 ? 3 : 4;
      for (Index first = 0; first < x.length; first += kMost * W) {
        const Lines<S> part = {x.data + first, x.count,
                               std::min<Index>(kMost * W, x.length - first), x.pitch};
        for_each_constant<kMost>([&](auto last) {
          if (last != (part.length - 1) / W) return;
          some_blends<count, last + 1>(part, some, results + p * pitch + first, pitch, ahead);
        });
      }
    });
  }

 private:
  // Calls use(first, count as a constant), for groups whose sums fit in the registers.
  template <class Use>
  static FL_INLINE void in_groups(Index count, const Use& use) {
    Index p = 0;
    for (; p + 4 <= count; p += 4) use(p, std::integral_constant<int, 4>());
    if (count - p >= 2) use(std::exchange(p, p + 2), std::integral_constant<int, 2>());
    if (p < count) use(p, std::integral_constant<int, 1>());
  }

  static FL_INLINE V widened(Vec<S> x) {
    if constexpr (std::is_same_v<S, T>) {
      return x;
    } else {
      return widen(x);
    }
  }

  template <int kCount>
  [[gnu::noinline]] static void some_dots(Lines<S> x, const T* vectors, Index vector_pitch,
                                          T* results, Index pitch, Prefetcher& shared) {
    Prefetcher ahead = shared;  // a copy stays in registers
    const Index whole = x.length / W * W;
    for (Index first = 0; first < x.count; first += kLines) {
      const S* lines[kLines];
      V sums[kLines * kCount];
      for_each_constant<kLines>([&](auto i) FL_ALWAYS {
        lines[i] = x.data + std::min(first + i, x.count - 1) * x.pitch;
      });
      for_each_constant<kLines * kCount>([&](auto k) FL_ALWAYS { sums[k] = 0; });
      const auto add = [&](Index j, const auto& load) FL_ALWAYS {
        for_each_constant<kLines>([&](auto i) FL_ALWAYS {
          const V element = widened(load(lines[i] + j));
          for_each_constant<kCount>([&](auto p) FL_ALWAYS {
            V& sum = sums[p * kLines + i];
            sum = fma(element, V::load(vectors + p * vector_pitch + j), sum);
          });
        });
      };
      for (Index j = 0; j < whole; j += W) {
        add(j, [](const S* from) FL_ALWAYS { return Vec<S>::load(from); });
        ahead.after_reading(kLines * W * sizeof(S));
      }
      if (const int rest = x.length - whole) {
        add(whole, [&](const S* from) FL_ALWAYS { return Vec<S>::load(from, rest, 0); });
        ahead.after_reading(kLines * rest * sizeof(S));
      }
      for_each_constant<kLines * kCount>([&](auto k) FL_ALWAYS {
        results[k / kLines * pitch + first + k % kLines] = sum_lanes(sums[k]);
      });
    }
    shared = ahead;
  }

  template <int kCount, int kVectors>
  [[gnu::noinline]] static void some_blends(Lines<S> x, Factors factors, T* results, Index pitch,
                                            Prefetcher& shared) {
    Prefetcher ahead = shared;
    const int rest = x.length - (kVectors - 1) * W;
    V sums[kCount * kVectors];
    for_each_constant<kCount * kVectors>([&](auto k) FL_ALWAYS { sums[k] = 0; });
    for (Index i = 0; i < x.count; ++i) {
      const S* const line = x.data + i * x.pitch;
      const T* const factor = factors.data + i * factors.line_step;
      for_each_constant<kVectors>([&](auto v) FL_ALWAYS {
        const V element = widened(v + 1 < kVectors ? Vec<S>::load(line + v * W)
                                                   : Vec<S>::load(line + v * W, rest, 0));
        for_each_constant<kCount>([&](auto p) FL_ALWAYS {
          V& sum = sums[p * kVectors + v];
          sum = fma(element, V(factor[p * factors.blend_step]), sum);
        });
      });
      ahead.after_reading(x.length * sizeof(S));
    }
    for_each_constant<kCount * kVectors>([&](auto k) FL_ALWAYS {
      sums[k].store(results + k / kVectors * pitch + k % kVectors * W);
    });
    shared = ahead;
  }
};

}  // namespace fusedloss
