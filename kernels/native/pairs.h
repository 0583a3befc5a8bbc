// bfloat16 products with float32 sums. Two bfloat16 numbers that belong to the same sum share the 32 bits of a
// float, so all code that only moves values about serves both precisions, and a sum is half as long.
#pragma once
#include "host.h"

constexpr uint32_t HIGH = 0xFFFF0000;

#if defined(__AVX512BF16__) && !defined(FORCED_LANES)
constexpr bool HAS_BFLOAT16 = true;
INLINE Vec add_pairs(Vec total, Vec a, Vec b) { return _mm512_dpbf16_ps(total, __m512bh(a), __m512bh(b)); }
#else
constexpr bool HAS_BFLOAT16 = false;  // this stand-in is slower than float32, and lets tests run on any CPU
INLINE Vec add_pairs(Vec total, Vec a, Vec b) {
  return total + Vec(Words(a) << 16) * Vec(Words(b) << 16) + Vec(Words(a) & HIGH) * Vec(Words(b) & HIGH);
}
#endif

// The nearest bfloat16, in the high half of each word. Rounding a NaN could carry it over into 0.
INLINE Words rounded(Vec v) { return (v == v ? Words(v) + 0x8000 : Words(v)) & HIGH; }

INLINE Vec pair_of(Vec first, Vec second) { return Vec(rounded(second) | rounded(first) >> 16); }

// Writes values whole, or as one half of pairs. The first half clears the second.
template <bool PAIRS> struct Half {
  const Words kept, shift;

  explicit Half(bool second) : kept(Words{} + (second ? 0xFFFF : 0)), shift(Words{} + (second ? 0 : 16)) {}
  INLINE void put(Vec &to, Vec value) const {
    to = PAIRS ? Vec((Words(to) & kept) | rounded(value) >> shift) : value;
  }
};

// Stores neighbouring lanes as pairs, in half a vector.
INLINE void store_pairs(float *to, Vec v) {
  typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));
#if defined(__AVX512BF16__) && !defined(FORCED_LANES)
  auto halves = _mm512_cvtneps_pbh(v);
#else
  Halves halves = __builtin_convertvector(rounded(v) >> 16, Halves);
#endif
  std::memcpy(to, &halves, sizeof(Halves));
}

// The same for `count` floats, in whole vectors. `to` may be `from`.
INLINE void pair_neighbours(const float *from, Index count, float *to) {
  each_vector(count, [=](Index i, Index lanes) INLINED { store_pairs(to + i / 2, load(from + i, lanes)); });
}

// A copy of a tensor with neighbours along its first or second axis in pairs.
struct Paired {
  Tensor tensor;
  Scratch memory{ceil_div(tensor.size(), LANES)};

  Paired(const Tensor &from, int axis)
      : tensor{nullptr, ceil_div(from.n, 2 - axis), ceil_div(from.c, 1 + axis), from.h, from.w} {
    tensor.data = memory.floats();
    Index length = axis ? from.c : from.n, pairs = ceil_div(length, 2), size = (axis ? 1 : from.c) * from.area();
    Index pieces = ceil_div(size, PIECE);
    if (size == 1 && length % 2 == 0) narrow(from.data);
    else run_shares(tensor.size() / size * pieces, [=, to = tensor.data](Range jobs) {
      Index slice = jobs.begin / pieces, piece = jobs.begin % pieces, first = slice % pairs * 2;
      const float *low = from.data + (slice / pairs * length + first) * size;
      for (Index job = jobs.begin; job < jobs.end; job++) {
        bool whole = first + 1 < length;
        each_vector(std::min(PIECE, size - piece * PIECE), [=](Index i, Index count) INLINED {
          i += piece * PIECE;
          Vec second = whole ? load(low + size + i, count) : Vec{};
          store(to + slice * size + i, pair_of(load(low + i, count), second), count);
        });
        if (++piece < pieces) continue;
        piece = 0, slice++, low += (1 + whole) * size, first = first + 2 < length ? first + 2 : 0;
      }
    });
  }

 private:
  static constexpr Index PIECE = 4096;

  // Where the partners are neighbours in memory.
  void narrow(const float *from) const {
    run_shares(ceil_div(2 * tensor.size(), LANES), [=, to = tensor.data, size = 2 * tensor.size()](Range mine) {
      Range span = block_at(mine.begin * LANES, mine.size() * LANES, size);
      pair_neighbours(from + span.begin, span.size(), to + span.begin / 2);
    });
  }
};
