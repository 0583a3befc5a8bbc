// The one matrix product behind every convolution.
#pragma once
#include "pairs.h"

// The right-hand matrix and the result are panels: rows of two vectors, side by side.
constexpr Index PANEL = 2 * LANES;
// Rows that are summed together. AVX2 has 16 registers, of which the operands need four.
constexpr int ROWS = LANES == 16 ? 8 : 6;

// A matrix whose element (i, k) is data[rows[i] + columns[k]]. The tables let one routine read image
// patches, Winograd tiles and the transposes of both where they lie.
struct Indexed {
  const float *data;
  const Index *rows, *columns;
  bool pairs;  // of bfloat16 along k, in this matrix and in the one that it multiplies

  Indexed from(Index row, Index column) const { return {data, rows + row, columns + column, pairs}; }
};

// total += one column of some rows, times one row of a panel.
template <bool PAIRS, int HEIGHT, int VECTORS>
INLINE void add_products(Vec (&total)[HEIGHT][VECTORS], const float *const (&row)[HEIGHT], Index column, const Vec *b) {
  UNROLL for (int i = 0; i < HEIGHT; i++) {
    Vec each = splat(row[i][column]);
    UNROLL for (int v = 0; v < VECTORS; v++)
      total[i][v] = PAIRS ? add_pairs(total[i][v], each, b[v]) : total[i][v] + each * b[v];
  }
}

template <int HEIGHT, int VECTORS, bool PAIRS>
void multiply_rows(Indexed a, const Vec *b, Vec *c, Index depth, bool accumulate) {
  const float *row[HEIGHT];
  Vec total[HEIGHT][VECTORS];
  UNROLL for (int i = 0; i < HEIGHT; i++) {
    row[i] = a.data + a.rows[i];
    UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = accumulate ? c[2 * i + v] : Vec{};
  }
  _Pragma("GCC unroll 2") for (Index k = 0; k < depth; k++) add_products<PAIRS>(total, row, a.columns[k], b + 2 * k);
  UNROLL for (int i = 0; i < HEIGHT; i++)
    UNROLL for (int v = 0; v < VECTORS; v++) c[2 * i + v] = total[i][v];
}

template <int HEIGHT, int VECTORS, bool PAIRS>
INLINE void multiply_all_rows(Indexed a, const Vec *b, Vec *c, Index rows, Index depth, bool accumulate) {
  for (; rows >= HEIGHT; rows -= HEIGHT, a.rows += HEIGHT, c += 2 * HEIGHT)
    multiply_rows<HEIGHT, VECTORS, PAIRS>(a, b, c, depth, accumulate);
  if constexpr (HEIGHT > 1) multiply_all_rows<HEIGHT - 1, VECTORS, PAIRS>(a, b, c, rows, depth, accumulate);
}

// How many of a panel's two vectors are in use when `width` columns are left.
inline Index vectors_for(Index width) { return width > LANES ? 2 : 1; }

// c (rows x width) = a (rows x depth) * b (depth x width), added to c if `accumulate`.
inline void multiply(Indexed a, const Vec *b, Vec *c, Index rows, Index depth, Index width, bool accumulate) {
  bool both = vectors_for(width) == 2;
  if (a.pairs && both) multiply_all_rows<ROWS, 2, true>(a, b, c, rows, depth, accumulate);
  else if (a.pairs) multiply_all_rows<ROWS, 1, true>(a, b, c, rows, depth, accumulate);
  else if (both) multiply_all_rows<ROWS, 2, false>(a, b, c, rows, depth, accumulate);
  else multiply_all_rows<ROWS, 1, false>(a, b, c, rows, depth, accumulate);
}
