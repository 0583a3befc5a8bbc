// What is done to whole channels: joining them, and their statistics.
#include <cmath>

#include "norm.h"

// The inputs of both kernels: (tensors..., each one's first channel and the one after its last).
// Calls visit(the tensor's number, its plane's offset, the joined plane or null) for every plane of the tensors.
template <class Visit> static void each_plane(const Tensors &args, Index count, Tensor joined, Visit visit) {
  const Tensor &spans = args[count];
  expect_count("settings", spans.size(), 2 * count);
  for (Index t = 0, taken = 0; t < count; t++) {
    const Tensor &x = args[t];
    Range span{Index(spans[2 * t]), std::min<Index>(spans[2 * t + 1], x.c)};
    run_each(x.n * x.c, [&](Index plane) {
      Index place = plane % x.c - span.begin;
      visit(t, plane * x.area(), within(place, span.size()) ? joined.plane(plane / x.c, taken + place) : nullptr);
    });
    taken += span.size();
  }
}

// (the inputs) -> those channels side by side
KERNEL(Join, VARIES) {
  each_plane(args, args.size() - 2, args.back(), [&](Index t, Index offset, float *to) {
    if (to) std::copy_n(args[t].data + offset, args[t].area(), to);
  });
}

// (the inputs, dy) -> each tensor's gradient
KERNEL(JoinGrad, VARIES) {
  Index count = args.size() / 2 - 1;
  each_plane(args, count, args[count + 1], [&](Index t, Index offset, const float *from) {
    const Tensor &dx = args[count + 2 + t];
    if (from) std::copy_n(from, dx.area(), dx.data + offset);
    else std::fill_n(dx.data + offset, dx.area(), 0.f);
  });
}

// (x, what is added to each variance) -> each plane's mean plus its standard deviation
KERNEL(Contrast, 3) {
  Tensor x{args[0].data, 1, args[2].size(), args[0].h, args[0].w};
  run_each(x.c, [&](Index c) { args[2][c] = norm::contrast(x, c, args[1][0]); });
}

// (x, the same, dy) -> dx
KERNEL(ContrastGrad, 4) {
  Tensor x{args[0].data, 1, args[2].size(), args[0].h, args[0].w};
  run_each(x.c, [&](Index c) {
    auto [mean, variance] = norm::statistics(x, c);
    float each = args[2][c] / x.area();
    norm::forward(x, c, {mean, float(each / std::sqrt(variance + args[1][0])), each, 1, nullptr}, args[3].data);
  });
}

// `Gate` in nets/restoration/nafnet.py. (x, no settings) -> the product of the two halves of its channels
KERNEL(Gate, 3) {
  const Tensor x = args[0], y = args[2];
  run_each(y.n * y.c, [=](Index p) {
    const float *first = x.plane(p / y.c, p % y.c), *second = first + y.c * y.area();
    each_vector(y.area(), [=, to = y.plane(0, p)](Index i, Index count) INLINED {
      store(to + i, load(first + i, count) * load(second + i, count), count);
    });
  });
}

// (the same, dy) -> dx
KERNEL(GateGrad, 4) {
  const Tensor x = args[0], dy = args[2], dx = args[3];
  run_each(x.n * x.c, [=](Index p) {
    const float *other = x.plane(p / x.c, (p + dy.c) % x.c), *grad = dy.plane(p / x.c, p % dy.c);
    each_vector(x.area(), [=, to = dx.plane(0, p)](Index i, Index count) INLINED {
      store(to + i, load(other + i, count) * load(grad + i, count), count);
    });
  });
}
