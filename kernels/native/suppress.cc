// Non-maximum suppression, on one box a lane. Only a box that survives is compared with those after it.
#include "host.h"

// (rows of x1, y1, x2, y2 and a score that falls, the IoU above which a box goes) -> 1 for each survivor
KERNEL(Suppress) {
  Tensor rows = args[0];
  Index count = rows.n, vectors = ceil_div(count, LANES), step = vectors * LANES;
  Scratch memory(5 * vectors);
  std::fill_n(+memory, 5 * vectors, Vec{});
  Vec *x1 = memory, *y1 = x1 + vectors, *x2 = y1 + vectors, *y2 = x2 + vectors, *alive = y2 + vectors;
  for (Index i = 0; i < count; i++)
    for (Index field = 0; field < 5; field++) memory.floats()[field * step + i] = field < 4 ? rows[5 * i + field] : 1;
  auto low = [](Vec a, Vec b) { return a < b ? a : b; };
  auto high = [](Vec a, Vec b) { return a > b ? a : b; };
  for (Index i = 0; i < count; i++) {
    if (!(args[2][i] = alive[i / LANES][i % LANES])) continue;
    const float *box = &rows[5 * i];
    Vec left = splat(box[0]), top = splat(box[1]), right = splat(box[2]), bottom = splat(box[3]);
    Vec area = (right - left) * (bottom - top), limit = splat(args[1][0]);
    for (Index v = i / LANES; v < vectors; v++) {
      Vec shared = high(low(right, x2[v]) - high(left, x1[v]), Vec{}) * high(low(bottom, y2[v]) - high(top, y1[v]), Vec{});
      alive[v] = shared / (area + (x2[v] - x1[v]) * (y2[v] - y1[v]) - shared) > limit ? Vec{} : alive[v];
    }
  }
}
