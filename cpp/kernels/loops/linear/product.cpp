#include "kernels/loops/linear/product.hpp"

#include "kernels/simd/integers.hpp"

namespace fusedloss {
namespace {

// The steps of a product, on one register.
template <class Code>
struct Arithmetic {
  using Register = Vec<Code>;
  static FL_INLINE Register load(const Code* from) { return Register::load(from); }
  static FL_INLINE Register repeat(Code word) { return ei::pset1<isa::Packet<Code>>(word); }
  static FL_INLINE Register add(Register line, Register lanes, Register sum) {
    return fma(line, lanes, sum);
  }
};

#ifdef FL_INTEGER_DOTS
template <std::integral Code>
struct Arithmetic<Code> {
  using Register = Words;
  static FL_INLINE Words load(const std::uint32_t* from) { return load_words(from); }
  static FL_INLINE Words repeat(std::uint32_t word) { return Words{} + word; }
  static FL_INLINE Words add(Words line, Words lanes, Words sum) {
    return add_dots<Code>(line, lanes, sum);
  }
};
#endif

// Moves through the upcoming memory by `pace` bytes for each word that is multiplied.
struct Fetch {
  std::uintptr_t address;
  Index pace;
};

// One slab of one panel, which fills `kVectors` registers.
template <class Code, int kVectors>
struct SlabProduct {
  using T = NumberOf<Code>;
  using Word = WordOf<Code>;
  using A = Arithmetic<Code>;
  static constexpr int W = kLanes<T>;
  // Eight sums keep the multipliers busy, and more than 24 leave no register for the operands.
  static constexpr int kMostLines = kVectors == 1 ? 8 : 6;

  Matrix<T> sum;  // the panel's columns
  const Factor<Code>&lines, &panels;
  Index first_lane, slab;

  void run(Fetch& fetch) const {
    Index first = 0;
    for (; lines.count - first > 2; first += kMostLines) add_lines<kMostLines>(first, fetch);
    if (first < lines.count) add_lines<2>(first, fetch);
  }

  // Where fewer lines are left, the last is repeated, and stored once.
  template <int kLines>
  [[gnu::noinline]] void add_lines(Index first, Fetch& fetch) const {
    const Range words = piece(slab * kSlabWords, kSlabWords, lines.words);
    const Index count = std::min<Index>(kLines, lines.count - first), step = lines.word_step;
    const Word* line = lines.data + first * lines.vector_step + words.first * step;
    const Word* lanes = panels.at(first_lane, words.first);
    Index offsets[kLines];
    typename A::Register sums[kLines * kVectors];
    for_each_constant<kLines>([&](auto i) FL_ALWAYS {
      offsets[i] = std::min<Index>(i, count - 1) * lines.vector_step;
      for_each_constant<kVectors>([&](auto v) FL_ALWAYS {
        sums[i * kVectors + v] = start(v);
        if (i < count) __builtin_prefetch(sum.row(first + i) + v * W, 1);
      });
    });

    auto [address, pace] = fetch;
    for (const Word* const end = lanes + words.count * kPanel<Code>; lanes < end;) {
      typename A::Register loaded[kVectors];
      for_each_constant<kVectors>([&](auto v) FL_ALWAYS { loaded[v] = A::load(lanes + v * W); });
      for_each_constant<kLines>([&](auto i) FL_ALWAYS {
        const auto word = A::repeat(line[offsets[i]]);
        for_each_constant<kVectors>([&](auto v) FL_ALWAYS {
          sums[i * kVectors + v] = A::add(word, loaded[v], sums[i * kVectors + v]);
        });
      });
      __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
      address += pace;
      lanes += kPanel<Code>;
      line += step;
    }
    fetch.address = address;

    const SlabProduct self = *this;  // a copy that no store can alias
    const float *const lane_units = kIsInteger<Code> ? panels.units + panels.slot(slab, first_lane)
                                                     : nullptr,
                       *const line_units =
                           kIsInteger<Code> ? lines.units + lines.slot(slab, first) : nullptr;
    const int last = sum.columns - (kVectors - 1) * W;
    for_each_constant<kLines * kVectors>([&](auto k) FL_ALWAYS {
      constexpr int i = k / kVectors, v = k % kVectors;
      if (i >= count) return;
      const auto added = [&](Vec<T> old) FL_ALWAYS {
        if constexpr (kIsInteger<Code>) {
          return fma(as_floats(sums[k]) * Vec<T>::load(lane_units + v * W), line_units[i], old);
        } else {
          return old + sums[k];
        }
      };
      T* const to = self.sum.row(first + i) + v * W;
      if (v + 1 < kVectors || last == W) return added(Vec<T>::load(to)).store(to);
      added(Vec<T>::load(to, last, 0)).store(to, last);
    });
  }

  FL_INLINE typename A::Register start(int vector) const {
    if constexpr (sizeof(Code) == 1) {
      return A::load(panels.starts + panels.slot(slab, first_lane) + vector * W);
    }
    return A::repeat(0);
  }
};

}  // namespace

template <class Code>
void add_product(Matrix<NumberOf<Code>> sum, const Factor<Code>& lines, const Factor<Code>& panels,
                 Upcoming upcoming) {
  constexpr Index W = kLanes<NumberOf<Code>>, kCacheLine = 64;
  const Index steps = ceil_div(panels.count, kPanel<Code>) * ceil_div(lines.count, 8) * lines.words;
  if (steps == 0) return;
  Fetch fetch = {reinterpret_cast<std::uintptr_t>(upcoming.data ? upcoming.data : (char*)sum.data),
                 std::min(ceil_div(upcoming.bytes, steps), kCacheLine)};
  for (Index first = 0; first < panels.count; first += kPanel<Code>) {
    const auto columns = sum.some_columns(piece(first, kPanel<Code>, panels.count));
    for_each_constant<kPanel<Code> / W>([&](auto last) {
      if (last != (columns.columns - 1) / W) return;
      for (Index slab = 0; slab < lines.slabs(); ++slab) {
        SlabProduct<Code, last + 1>{columns, lines, panels, first, slab}.run(fetch);
      }
    });
  }
}

#define FL_INSTANTIATE(Code)                                                                  \
  template void add_product(Matrix<NumberOf<Code>>, const Factor<Code>&, const Factor<Code>&, \
                            Upcoming)
FL_INSTANTIATE(float);
FL_INSTANTIATE(double);
#ifdef FL_INTEGER_DOTS
FL_INSTANTIATE(std::int16_t);
FL_INSTANTIATE(std::int8_t);
#endif

}  // namespace fusedloss
