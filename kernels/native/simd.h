// Vectors as wide as the CPU's (AVX-512, AVX, or NEON and SSE), and moves between planes and lanes.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#ifdef __AVX512F__
#include <immintrin.h>
#endif

using Index = int64_t;

#if defined(FORCED_LANES)  // lets tests run another CPU's width
constexpr Index LANES = FORCED_LANES;
#elif defined(__AVX512F__)
#ifndef __SANITIZE_ADDRESS__  // which does not check them
#define HAS_MASKS
#endif
constexpr Index LANES = 16;
#elif defined(__AVX__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif

typedef float Vec __attribute__((vector_size(LANES * 4)));
typedef int32_t IntVec __attribute__((vector_size(LANES * 4)));
typedef uint32_t Words __attribute__((vector_size(LANES * 4)));

#define INLINED __attribute__((always_inline))  // for a lambda
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 16")

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

// Whether 0 <= i < size. As an unsigned number, a negative one is too large.
constexpr bool within(Index i, Index size) { return uint64_t(i) < uint64_t(size); }

INLINE Vec splat(float value) { return value - Vec{}; }

INLINE Vec low(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec high(Vec a, Vec b) { return a > b ? a : b; }

// Every activation is a slope on the negative side: 0 is ReLU, 1 is none, a parameter is PReLU. NaN stays NaN.
INLINE Vec activate(Vec z, Vec slope) {
  z = high(slope == 0 ? Vec{} : splat(-INFINITY), z);  // ReLU's 0 times -inf would be NaN
  return z > 0 ? z : z * slope;
}
INLINE Vec activate(Vec z, float slope) { return activate(z, splat(slope)); }

// e to the power of x, for x up to 0, as 2^n e^r with r within half of log 2.
INLINE Vec exponential(Vec x) {
  x = x < -87 ? splat(-87) : x;
  IntVec n = __builtin_convertvector(x * 1.44269504f - 0.5f, IntVec);
  Vec whole = __builtin_convertvector(n, Vec), r = x - whole * 0.693359375f + whole * 2.12194440e-4f, series = splat(1);
  UNROLL for (int term = 7; term > 0; term--) series = 1 + series * r * (1.f / term);
  return series * Vec((n + 127) << 23);
}

INLINE Vec root(Vec v) {
  UNROLL for (Index i = 0; i < LANES; i++) v[i] = std::sqrt(v[i]);
  return v;
}

INLINE Vec sigmoid(Vec x) {
  Vec small = exponential(low(-x, x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

// From 0 to `top`. NaN stays NaN.
INLINE Vec clamped(Vec x, float top) { return low(splat(top), high(Vec{}, x)); }

// The first `count` lanes from memory, and `rest` in the others.
INLINE Vec load(const float *from, Index count = LANES, float rest = 0) {
  Vec v = splat(rest);
  if (count == LANES) std::memcpy(&v, from, sizeof v);
#ifdef HAS_MASKS
  else v = _mm512_mask_loadu_ps(v, (1u << count) - 1, from);
#else
  else for (Index i = 0; i < count; i++) v[i] = from[i];
#endif
  return v;
}

INLINE void store(float *to, Vec v, Index count = LANES) {
  if (count == LANES) std::memcpy(to, &v, sizeof v);
#ifdef HAS_MASKS
  else _mm512_mask_storeu_ps(to, (1u << count) - 1, v);
#else
  else for (Index i = 0; i < count; i++) to[i] = v[i];
#endif
}

INLINE double sum(Vec v) {
  double total = 0;
  for (Index i = 0; i < LANES; i++) total += v[i];
  return total;
}

// The same in float32, by halves.
INLINE float quick_sum(Vec v) {
  UNROLL for (int half = LANES / 2; half > 0; half /= 2)
    UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
  return v[0];
}

// Calls visit(offset, count) for each vector of an array; only the last can be short.
template <class Visit> INLINE void each_vector(Index size, Visit visit) {
  Index i = 0;
  for (; i + LANES <= size; i += LANES) visit(i, LANES);
  if (i < size) visit(i, size - i);
}

// Unlike std::copy_n, without a call: most runs are a row of an image.
template <class Change> INLINE void copy(const float *from, Index size, float *to, Change change) {
  each_vector(size, [=](Index i, Index count) INLINED { store(to + i, change(load(from + i, count)), count); });
}
INLINE void copy(const float *from, Index size, float *to) { copy(from, size, to, [](Vec v) { return v; }); }

// One round of a transposition. Rounds 1 and 2 interleave within groups of four lanes, and wider ones
// swap whole groups: those are the shuffles that take one instruction everywhere.
template <int ROUND, int HIGH, size_t... I> INLINE Vec mix(Vec a, Vec b, std::index_sequence<I...>) {
#define LANE(i) (ROUND < 4 ? i / 4 * 4 + i % 4 / 2 + 2 * HIGH + i % 2 * LANES \
                           : (i & ~ROUND) + HIGH * ROUND + (i & ROUND ? LANES : 0))
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANE(I)...);
#else
  return __builtin_shuffle(a, b, IntVec{LANE(I)...});
#endif
#undef LANE
}

template <int ROUND = 1> INLINE void transpose(Vec (&rows)[LANES]) {
  if constexpr (ROUND < LANES) {
    constexpr int partner = ROUND < 4 ? 3 - ROUND : ROUND;
    UNROLL for (int i = 0; i < LANES; i++) {
      if (i & partner) continue;
      Vec a = rows[i], b = rows[i + partner];
      rows[i] = mix<ROUND, 0>(a, b, std::make_index_sequence<LANES>());
      rows[i + partner] = mix<ROUND, 1>(a, b, std::make_index_sequence<LANES>());
    }
    transpose<ROUND * 2>(rows);
  }
}

// Calls put(i, v) for `count` values of i, with v[lane] = from[lane * stride + i]. Lanes from `planes` on are zero.
template <class Put> INLINE void each_in_lanes(const float *from, Index stride, Index planes, Index count, Put put) {
  if (count < LANES) {
    Vec square[LANES];
    UNROLL for (int j = 0; j < LANES; j++) square[j] = j < planes && count > 0 ? load(from + j * stride, count) : Vec{};
    transpose(square);
    for (Index i = 0; i < count; i++) put(i, square[i]);
    return;
  }
  for (Index next = 0; next < count; next += LANES) {
    Index i = std::min(next, count - LANES);  // the last square overlaps the one before
    Vec square[LANES];
    if (planes >= LANES) UNROLL for (int j = 0; j < LANES; j++) square[j] = load(from + j * stride + i);
    else UNROLL for (int j = 0; j < LANES; j++) square[j] = j < planes ? load(from + j * stride + i) : Vec{};
    transpose(square);
    UNROLL for (int j = 0; j < LANES; j++) put(i + j, square[j]);
  }
}

// The same into to[i * step].
inline void to_lanes(const float *from, Index stride, Index planes, Index count, Vec *to, Index step = 1) {
  each_in_lanes(from, stride, planes, count, [=](Index i, Vec v) { to[i * step] = v; });
}

// The reverse of each_in_lanes, for the vectors get(i). Lanes from `planes` on are dropped.
template <class Get> INLINE void each_in_planes(float *to, Index stride, Index planes, Index count, Get get) {
  if (count < LANES) {
    Vec square[LANES];
    UNROLL for (int i = 0; i < LANES; i++) square[i] = i < count ? get(i) : Vec{};
    transpose(square);
    for (Index j = 0; j < std::min(planes, LANES); j++) store(to + j * stride, square[j], count);
    return;
  }
  for (Index next = 0; next < count; next += LANES) {
    Index i = std::min(next, count - LANES);
    Vec square[LANES];
    UNROLL for (int j = 0; j < LANES; j++) square[j] = get(i + j);
    transpose(square);
    if (planes >= LANES) UNROLL for (int j = 0; j < LANES; j++) store(to + j * stride + i, square[j]);
    else UNROLL for (int j = 0; j < LANES; j++) if (j < planes) store(to + j * stride + i, square[j]);
  }
}

// The same from from[i * step].
inline void to_planes(float *to, Index stride, Index planes, Index count, const Vec *from, Index step = 1) {
  each_in_planes(to, stride, planes, count, [=](Index i) { return from[i * step]; });
}
