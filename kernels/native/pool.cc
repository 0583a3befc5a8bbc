// Max pooling, on one plane a lane.
#include <cmath>

#include "host.h"

namespace {

// Calls visit(output pixel, maximum, its input pixel, a loop over the window) on every window of one vector of planes.
// The first of equal values wins, and a NaN beats all.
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
      auto each_pixel = [=, step = x.w](auto see) INLINED {
        for (Index i = rows.begin; i < rows.end; i++)
          for (Index p = i * step + columns.begin; p < i * step + columns.end; p++) see(p);
      };
      each_pixel([&](Index p) INLINED {
        auto wins = in[p] > best || in[p] != in[p];
        where = wins ? IntVec{} + int32_t(p) : where;
        best = wins ? in[p] : best;
      });
      visit(row * y.w + column, best, where, each_pixel);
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
      each_window(x, y, window, plane, in, [&](Index p, Vec best, IntVec, auto) { out[p] = best; });
      to_planes(y.plane(0, plane), y.area(), y.n * y.c - plane, y.area(), out);
    }
  });
}

// (x, settings, dy) -> dx
KERNEL(MaxPoolGrad, 4) {
  Tensor x = args[0], dy = args[2], dx = args[3];
  PoolSettings window = record_of<PoolSettings>(args[1]);
  run_shares(ceil_div(x.n * x.c, LANES), [&](Range groups) {
    Scratch in(x.area()), out(dy.area()), sums(x.area());
    for (Index plane = groups.begin * LANES; plane < groups.end * LANES; plane += LANES) {
      std::fill_n(+sums, x.area(), Vec{});
      to_lanes(dy.plane(0, plane), dy.area(), x.n * x.c - plane, dy.area(), out);
      each_window(x, dy, window, plane, in, [to = +sums, from = +out](Index p, Vec, IntVec where, auto each_pixel) {
        each_pixel([=, grad = from[p]](Index i) INLINED { to[i] += where == int32_t(i) ? grad : Vec{}; });
      });
      to_planes(dx.plane(0, plane), x.area(), x.n * x.c - plane, x.area(), sums);
    }
  });
}
