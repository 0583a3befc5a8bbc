// Max pooling, on one plane a lane.
#include <cmath>

#include "host.h"

namespace {

// Calls visit(output pixel, maximum, its input pixel) on every window of one vector of planes. The first of
// equal values wins, and a NaN beats all.
// `settings` holds the window, the strides, and the top and left padding, which is negative for "same".
template <class Visit>
void each_window(const Tensor &x, const Tensor &y, Tensor settings, Index plane, Vec *in, Visit visit) {
  Index height = settings[0], width = settings[1], stride_h = settings[2], stride_w = settings[3];
  Index top = leading_padding(settings[4], x.h, y.h, height, stride_h);
  Index left = leading_padding(settings[5], x.w, y.w, width, stride_w);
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
KERNEL(MaxPool) {
  Tensor x = args[0], y = args[2];
  run_shares(ceil_div(x.n * x.c, LANES), [&](Range groups) {
    Scratch in(x.area()), out(y.area());
    for (Index plane = groups.begin * LANES; plane < groups.end * LANES; plane += LANES) {
      each_window(x, y, args[1], plane, in, [&](Index p, Vec best, IntVec) { out[p] = best; });
      to_planes(y.plane(0, plane), y.area(), y.n * y.c - plane, y.area(), out);
    }
  });
}

// (x, settings, dy) -> dx
KERNEL(MaxPoolGrad) {
  Tensor x = args[0], dy = args[2], dx = args[3];
  run_shares(ceil_div(x.n * x.c, LANES), [&](Range groups) {
    Scratch in(x.area());
    for (Index plane = groups.begin * LANES; plane < groups.end * LANES; plane += LANES) {
      Index planes = std::min(LANES, x.n * x.c - plane);
      std::fill_n(dx.plane(0, plane), planes * dx.area(), 0.f);
      each_window(x, dy, args[1], plane, in, [&](Index p, Vec, IntVec where) {
        for (Index i = 0; i < planes; i++) dx.plane(0, plane + i)[where[i]] += dy.plane(0, plane + i)[p];
      });
    }
  });
}
