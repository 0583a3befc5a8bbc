// Enlargements that only move values.
#include "host.h"

namespace {

// The source of each of `to` pixels along an axis, rounded as MindSpore rounds it.
std::vector<Index> nearest(Index from, Index to) {
  std::vector<Index> sources(to);
  for (Index i = 0; i < to; i++) sources[i] = std::min<Index>(i * (float(from) / to), from - 1);
  return sources;
}

// Calls visit(a row of `packed`, where its first pixel is in `spread`, the distance to its next) for every row.
template <class Visit> void each_shuffled_row(const Tensor &packed, const Tensor &spread, Visit visit) {
  Index side = spread.w / packed.w;
  run_each(spread.n * spread.c * spread.h, [&](Index row) {
    Index plane = row / spread.h, i = row % spread.h;
    for (Index j = 0; j < side; j++)
      visit(packed.plane(0, (plane * side + i % side) * side + j) + i / side * packed.w,
            spread.data + row * spread.w + j, side);
  });
}

}  // namespace

// (fine, coarse, no settings) -> fine + coarse, enlarged by nearest neighbours
KERNEL(AddEnlarged, 4) {
  Tensor fine = args[0], coarse = args[1], y = args[3];
  std::vector<Index> rows = nearest(coarse.h, y.h), columns = nearest(coarse.w, y.w);
  run_each(y.n * y.c, [&](Index plane) {
    for (Index i = 0, at = plane * y.area(); i < y.h; i++) {
      const float *from = coarse.plane(0, plane) + rows[i] * coarse.w;
      for (Index column : columns) y[at] = fine[at] + from[column], at++;
    }
  });
}

// (the same, dy) -> the gradients of both
KERNEL(AddEnlargedGrad, 6) {
  Tensor dy = args[3], dx = args[5];
  std::vector<Index> rows = nearest(dx.h, dy.h), columns = nearest(dx.w, dy.w);
  run_each(dy.n * dy.c, [&](Index plane) {
    std::copy_n(dy.plane(0, plane), dy.area(), args[4].plane(0, plane));
    std::fill_n(dx.plane(0, plane), dx.area(), 0.f);
    for (Index i = 0, at = plane * dy.area(); i < dy.h; i++) {
      float *to = dx.plane(0, plane) + rows[i] * dx.w;
      for (Index column : columns) to[column] += dy[at++];
    }
  });
}

// x (n, c s s, h, w) -> y (n, c, s h, s w)
KERNEL(PixelShuffle, 2) {
  each_shuffled_row(args[0], args[1], [width = args[0].w](const float *from, float *to, Index step) {
    for (Index i = 0; i < width; i++) to[i * step] = from[i];
  });
}

// (dy, x) -> dx
KERNEL(PixelShuffleGrad, 3) {
  each_shuffled_row(args[2], args[0], [width = args[2].w](float *to, const float *from, Index step) {
    for (Index i = 0; i < width; i++) to[i] = from[i * step];
  });
}
