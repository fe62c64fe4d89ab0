#include "kernels/memory/transpose.hpp"

#include <algorithm>

#include "kernels/simd/vec.hpp"

namespace fusedloss {
namespace {

// The lanes of a piece of a register. The pieces are shuffled side by side, each with its own rows.
template <class T>
constexpr int kPieceLanes = kLanes<T> / isa::kPieces;

template <class Pick, class T>
struct InEachPiece {
  static constexpr int at(int lane) {
    const int source = Pick::at(lane % kPieceLanes<T>);
    return source / kPieceLanes<T> * kLanes<T> + lane / kPieceLanes<T> * kPieceLanes<T> +
           source % kPieceLanes<T>;
  }
};

// Where the vectors of a group lie: number k at `data + k * step`. On the side that has the short
// rows, a vector's pieces are `piece_step` apart. On the other they follow each other.
template <class T>
struct Side {
  T* data;
  Index step, piece_step = 0;
};

template <bool kInPieces, class T>
FL_INLINE Vec<T> load(Side<const T> side, int k) {
  const T* const from = side.data + k * side.step;
  return kInPieces ? isa::load_pieces(from, side.piece_step) : Vec<T>::load(from);
}

template <bool kInPieces, class T>
FL_INLINE void store(Side<T> side, int k, Vec<T> x) {
  T* const to = side.data + k * side.step;
  kInPieces ? isa::store_pieces(to, side.piece_step, x.raw[0]) : x.store(to);
}

// K pieces hold W rows of K. Where element (lane) of result number `result` is among them:
template <int W, int K>
struct ToColumns {
  static constexpr int source(int result, int lane) { return lane * K + result; }
};
template <int W, int K>
struct ToRows {
  static constexpr int source(int result, int lane) {
    return (result * W + lane) % K * W + (result * W + lane) / K;
  }
};

// Takes what one result needs from input number kStep, and keeps what it has so far.
template <class Order, int W, int kResult, int kStep>
struct Merge {
  static constexpr int at(int lane) {
    const int source = Order::source(kResult, lane);
    if (source / W == kStep) return W + source % W;
    return kStep == 1 && source < W ? source : lane;
  }
};

template <class Order, int kResult, int kStep, class T>
FL_INLINE Vec<T> gather(const Vec<T>* inputs) {
  if constexpr (kStep == 0) {
    return inputs[0];
  } else {
    using Pick = InEachPiece<Merge<Order, kPieceLanes<T>, kResult, kStep>, T>;
    return shuffle<Pick>(gather<Order, kResult, kStep - 1>(inputs), inputs[kStep]);
  }
}

// Permutes groups of K vectors with K (K - 1) shuffles, which beats a padded square transpose
// up to half a piece's width.
template <bool kToColumns, class T, int... k>
void permute(Side<const T> from, Side<T> to, Index groups, std::integer_sequence<int, k...>) {
  constexpr int K = sizeof...(k), W = kLanes<T>;
  using Order =
      std::conditional_t<kToColumns, ToColumns<kPieceLanes<T>, K>, ToRows<kPieceLanes<T>, K>>;
  for (; groups > 0; --groups) {
    const Vec<T> inputs[] = {load<kToColumns>(from, k)...};
    (store<!kToColumns>(to, k, gather<Order, k, K - 1>(inputs)), ...);
    from.data += kToColumns ? W * K : W;
    to.data += kToColumns ? W : W * K;
  }
}

// Does the whole vectors of a block whose short side is dense, and moves the arguments on.
template <class T, int K = 2>
FL_INLINE void thin(const T*& from, Index from_pitch, Index& lines, Index& length, T*& to,
                    Index to_pitch) {
  constexpr int W = kLanes<T>, P = kPieceLanes<T>;
  if constexpr (K <= std::max(P / 2 + 1, 3)) {
    constexpr auto each = std::make_integer_sequence<int, K>();
    if (length == K && from_pitch == K) {
      const Index done = lines / W * W;
      permute<true, T>({from, P, P * K}, {to, to_pitch}, done / W, each);
      from += done * K;
      to += done;
      lines -= done;
    } else if (lines == K && to_pitch == K) {
      const Index done = length / W * W;
      permute<false, T>({from, from_pitch}, {to, P, P * K}, done / W, each);
      from += done;
      to += done * K;
      length -= done;
    } else {
      thin<T, K + 1>(from, from_pitch, lines, length, to, to_pitch);
    }
  }
}

// Takes lanes from two pieces in turn, from their first halves or from their second.
template <int W, bool kSecond>
struct Interleave {
  static constexpr int at(int lane) { return lane % 2 * W + kSecond * W / 2 + lane / 2; }
};

// Transposes a square in each piece, by interleaving as many times as its side has factors of 2.
template <class T>
FL_INLINE void transpose_pieces(Vec<T> (&rows)[kPieceLanes<T>]) {
  constexpr int P = kPieceLanes<T>;
  FL_UNROLL for (int size = 1; size < P; size *= 2) {
    Vec<T> before[P];
    for_each_constant<P>([&](auto k) FL_ALWAYS { before[k] = rows[k]; });
    for_each_constant<P>([&](auto k) FL_ALWAYS {
      rows[k] = shuffle<InEachPiece<Interleave<P, k % 2>, T>>(before[k / 2], before[k / 2 + P / 2]);
    });
  }
}

// A block of `many` by `few`, in strips of a vector by a piece. The last strip each way overlaps
// the one before it. The rows of `few` are those of `from` if kToColumns, and else those of `to`.
template <bool kToColumns, class T>
void in_strips(const T* from, Index from_pitch, Index many, Index few, T* to, Index to_pitch) {
  constexpr int W = kLanes<T>, P = kPieceLanes<T>;
  for (Index start = 0; start < many; start += W) {
    const Index i = std::min(start, many - W);
    for (Index column = 0; column < few; column += P) {
      const Index j = std::min(column, few - P);
      const Index line = kToColumns ? i : j, element = kToColumns ? j : i;
      const Side<const T> source = {from + line * from_pitch + element, from_pitch, P * from_pitch};
      const Side<T> image = {to + element * to_pitch + line, to_pitch, P * to_pitch};
      Vec<T> rows[P];
      for_each_constant<P>([&](auto k) FL_ALWAYS { rows[k] = load<kToColumns>(source, k); });
      transpose_pieces(rows);
      for_each_constant<P>([&](auto k) FL_ALWAYS { store<!kToColumns>(image, k, rows[k]); });
    }
  }
}

// Takes alternate blocks of kSize lanes from two vectors: their even blocks, or their odd ones.
template <int W, int kSize, bool kOdd>
struct Blocks {
  static constexpr int at(int lane) {
    return (lane & ~kSize) + kOdd * kSize + (lane & kSize ? W : 0);
  }
};

// Swaps the off-diagonal blocks of each size in turn.
template <class T, int kSize = kLanes<T> / 2>
FL_INLINE void transpose_square(Vec<T>* rows) {
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) {
    if (i & kSize) continue;
    const Vec<T> a = rows[i], b = rows[i + kSize];
    rows[i] = shuffle<Blocks<kLanes<T>, kSize, false>>(a, b);
    rows[i + kSize] = shuffle<Blocks<kLanes<T>, kSize, true>>(a, b);
  }
  if constexpr (kSize > 1) transpose_square<T, kSize / 2>(rows);
}

// Inlined, each of its addresses becomes a loop variable of the caller, and they all spill.
template <bool kAllLines, bool kAllLength, class T>
[[gnu::noinline]] void square(const T* from, Index from_pitch, int lines, int length, T* to,
                              Index to_pitch) {
  Vec<T> rows[kLanes<T>];
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i, from += from_pitch) {
    rows[i] = 0;
    if (kAllLines || i < lines) {
      rows[i] = kAllLength ? Vec<T>::load(from) : Vec<T>::load(from, length, 0);
    }
  }
  transpose_square(rows);
  FL_UNROLL for (int j = 0; j < kLanes<T>; ++j, to += to_pitch) {
    if (kAllLength || j < length) kAllLines ? rows[j].store(to) : rows[j].store(to, lines);
  }
}

// One line of a square. A few of these are quicker than the whole square.
template <class T>
[[gnu::noinline]] void sliver(const T* from, Index from_step, T* to, Index to_step) {
  FL_UNROLL for (int i = 0; i < kLanes<T>; ++i) to[i * to_step] = from[i * from_step];
}

}  // namespace

template <class T>
void transpose(const T* from, Index from_pitch, Index lines, Index length, T* to, Index to_pitch) {
  constexpr Index W = kLanes<T>;
  thin(from, from_pitch, lines, length, to, to_pitch);
  if constexpr (isa::kPieces > 1) {
    if (std::max(lines, length) >= W && std::min(lines, length) >= kPieceLanes<T>) {
      return lines >= length ? in_strips<true>(from, from_pitch, lines, length, to, to_pitch)
                             : in_strips<false>(from, from_pitch, length, lines, to, to_pitch);
    }
  }
  for (Index i = 0; i < lines; i += W) {
    for (Index j = 0; j < length; j += W) {
      const int m = std::min(W, lines - i), n = std::min(W, length - j);
      const T* corner = from + i * from_pitch + j;
      T* image = to + j * to_pitch + i;
      if (m == W && n == W) {
        square<true, true>(corner, from_pitch, m, n, image, to_pitch);
      } else if (m == W && n <= W / 4) {
        for (int b = 0; b < n; ++b) sliver(corner + b, from_pitch, image + b * to_pitch, 1);
      } else if (n == W && m <= W / 4) {
        for (int a = 0; a < m; ++a) sliver(corner + a * from_pitch, 1, image + a, to_pitch);
      } else if (m == W) {
        square<true, false>(corner, from_pitch, m, n, image, to_pitch);
      } else if (n == W) {
        square<false, true>(corner, from_pitch, m, n, image, to_pitch);
      } else {
        square<false, false>(corner, from_pitch, m, n, image, to_pitch);
      }
    }
  }
}

template void transpose(const float*, Index, Index, Index, float*, Index);
template void transpose(const double*, Index, Index, Index, double*, Index);

}  // namespace fusedloss
