// `Attention` in nets/detection/transformer.py, on one query a lane.
#include <cmath>

#include "frame.h"
#include "matmul.h"

namespace {

// e to the power of x, for x up to 0, as 2^n e^r with r within half of log 2.
INLINE Vec exponential(Vec x) {
  x = x < -87 ? splat(-87) : x;
  IntVec n = __builtin_convertvector(x * 1.44269504f - 0.5f, IntVec);
  Vec whole = __builtin_convertvector(n, Vec), r = x - whole * 0.693359375f + whole * 2.12194440e-4f, series = splat(1);
  UNROLL for (int term = 7; term > 0; term--) series = 1 + series * r * (1.f / term);
  return series * Vec((n + 127) << 23);
}

}  // namespace

// (queries (n, q, width), keys and values (n, k, width), a bias (n, 1, 1, k), the heads and the logits' scale)
// -> the mixed values (n, q, width)
KERNEL(Attend) {
  Tensor queries = args[0], keys = args[1], values = args[2], bias = args[3], y = args[5];
  const Index heads = args[4][0], width = y.h, depth = width / heads, panels = ceil_div(y.c, PANEL);
  std::vector<Index> tokens = steps(keys.c, width), channels = steps(depth, 1);
  run_each(y.n * heads * panels, [&, scale = args[4][1]](Index job) {
    Index n = job / panels / heads, first = job / panels % heads * depth;
    Range mine = block_at(job % panels * PANEL, PANEL, y.c);
    Scratch mixed(2 * depth), weights(2 * keys.c);
    each_vector(mine.size(), [&](Index i, Index count) {
      to_lanes(queries.plane(n, mine.begin + i) + first, width, count, depth, mixed + i / LANES, 2);
    });
    multiply({keys.plane(n, 0) + first, tokens.data(), channels.data()}, mixed, weights, keys.c, depth, mine.size(), false);
    Vec totals[2] = {};
    for (Index v = 0; v < vectors_for(mine.size()); v++) {
      Vec *own = weights + v, top = splat(-INFINITY), total{};
      for (Index k = 0; k < keys.c; k++) top = high(top, own[2 * k] = own[2 * k] * scale + bias.plane(n, 0)[k]);
      for (Index k = 0; k < keys.c; k++) total += own[2 * k] = exponential(own[2 * k] - top);
      totals[v] = total;
    }
    multiply({values.plane(n, 0) + first, channels.data(), tokens.data()}, weights, mixed, depth, keys.c, mine.size(), false);
    each_vector(mine.size(), [&](Index i, Index count) {
      each_in_planes(y.plane(n, mine.begin + i) + first, width, count, depth,
                     [&](Index c) { return mixed[2 * c + i / LANES] / totals[i / LANES]; });
    });
  });
}
