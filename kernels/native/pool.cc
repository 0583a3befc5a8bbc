// Max pooling, on one plane a lane.
#include <cmath>

#include "host.h"

namespace {

// Calls visit(output pixel, maximum, its input pixel) on every window of one vector of planes. The first of
// equal values wins, and a NaN beats all.
template <class Visit>
void each_window(const Tensor &x, const Tensor &y, PoolSettings window, Index plane, Vec *in, Visit visit) {
  Index height = window.height, width = window.width, stride_h = window.stride_h, stride_w = window.stride_w;
  Index top = leading_padding(window.top, x.h, y.h, height, stride_h);
  Index left = leading_padding(window.left, x.w, y.w, width, stride_w);
  to_lanes(x.plane(0, plane), x.area(), x.n * x.c - plane, x.area(), in);
  for (Index row = 0; row < y.h; row++)
    for (Index column = 0; column < y.w; column++) {
      Index i0 = row * stride_h - top, j0 = column * stride_w - left;
      Range rows{std::max<Index>(i0, 0), std::min(i0 + height, x.h)};
      Range columns{std::max<Index>(j0, 0), std::min(j0 + width, x.w)};
      Vec best = splat(-INFINITY);
      IntVec where = IntVec{} + int32_t(rows.begin * x.w + columns.begin);
      for (Index i = rows.begin; i < rows.end; i++)
        for (Index p = i * x.w + columns.begin; p < i * x.w + columns.end; p++) {
          auto wins = in[p] > best || in[p] != in[p];
          where = wins ? IntVec{} + int32_t(p) : where;
          best = wins ? in[p] : best;
        }
      visit(row * y.w + column, best, where);
    }
}

}  // namespace

// (x, settings) -> y
KERNEL(MaxPool, 3) {
  Tensor x = args[0], y = args[2];
  PoolSettings window = record_of<PoolSettings>(args[1]);
  run_shares(ceil_div(x.n * x.c, LANES), [&](Range groups) {
    Scratch in(x.area()), out(y.area());
    for (Index plane = groups.begin * LANES; plane < groups.end * LANES; plane += LANES) {
      each_window(x, y, window, plane, in, [&](Index p, Vec best, IntVec) { out[p] = best; });
      to_planes(y.plane(0, plane), y.area(), y.n * y.c - plane, y.area(), out);
    }
  });
}

// (x, settings, dy) -> dx
KERNEL(MaxPoolGrad, 4) {
  Tensor x = args[0], dy = args[2], dx = args[3];
  PoolSettings window = record_of<PoolSettings>(args[1]);
  run_shares(ceil_div(x.n * x.c, LANES), [&](Range groups) {
    Scratch in(x.area());
    for (Index plane = groups.begin * LANES; plane < groups.end * LANES; plane += LANES) {
      Index planes = std::min(LANES, x.n * x.c - plane);
      std::fill_n(dx.plane(0, plane), planes * dx.area(), 0.f);
      each_window(x, dy, window, plane, in, [&](Index p, Vec, IntVec where) {
        for (Index i = 0; i < planes; i++) dx.plane(0, plane + i)[where[i]] += dy.plane(0, plane + i)[p];
      });
    }
  });
}
