// What is done to whole channels: joining, gating and weighing them, and their statistics.
#include <cmath>

#include "conv.h"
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

namespace {

// For `ChannelAttention` in nets/restoration/nafnet.py: each plane's factor, a dense layer of its image's means.
struct Weighing {
  const Tensor planes;  // x as one image
  std::vector<float> means = std::vector<float>(planes.c), factors = means;
  const Conv dense;

  // sum_of(planes, p) is the sum of a plane.
  template <class Sum> Weighing(Tensor x, Tensor w, Tensor bias, Sum sum_of)
      : planes{x.data, 1, x.n * x.c, x.h, x.w},
        dense{{means.data(), x.n, x.c, 1, 1}, w, {factors.data(), x.n, x.c, 1, 1}, 1, 1, 1, 1, 0, 0} {
    run_each(planes.c, [&](Index p) { means[p] = sum_of(planes, p) / x.area(); });
    convolve(dense, {biased(bias.data, x.c).data()});
  }

  // to = from * factor + shift, for each plane
  void apply(float *from, const std::vector<float> &shifts, float *to) const {
    const Tensor given{from, 1, planes.c, planes.h, planes.w};
    run_each(planes.c, [&](Index p) { norm::forward(given, p, {0, factors[p], shifts[p], 1, nullptr}, to); });
  }
};

}  // namespace

// (x, w, bias, the count of channels) -> y
KERNEL(WeighChannels, 5) {
  const Weighing weighing(args[0], args[1], args[2], [](Tensor x, Index p) {
    return norm::sweep<1>(x, p, [=](Index i, Index count) INLINED {
      return norm::Terms<1>{load(x.data + i, count)};
    })[0];
  });
  weighing.apply(args[0].data, std::vector<float>(weighing.planes.c), args[4].data);
}

// (the same, dy) -> the gradients of the first three
KERNEL(WeighChannelsGrad, 8) {
  std::vector<float> by_factor(args[0].n * args[0].c), by_mean = by_factor;
  const Weighing weighing(args[0], args[1], args[2], [&, dy = args[4].data](Tensor x, Index p) {
    auto sums = norm::sweep<2>(x, p, [=](Index i, Index count) INLINED {
      const Vec v = load(x.data + i, count);
      return norm::Terms<2>{v, v * load(dy + i, count)};
    });
    return by_factor[p] = sums[1], sums[0];
  });
  Conv grads = weighing.dense;
  grads.y.data = by_factor.data(), grads.w.data = args[6].data;
  weight_gradient(grads), norm::sum_channels(grads.y, args[7].data);
  grads.w.data = args[1].data, grads.x.data = by_mean.data();
  deconvolve(grads, {std::vector<Affine>(grads.x.c, {1.f / args[0].area()}).data()});
  weighing.apply(args[4].data, by_mean, args[5].data);
}
