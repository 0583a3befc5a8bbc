// BatchNorm and the activation after it in one visit to each channel, and that activation alone.
// Every activation is a slope on the negative side: 0 is ReLU, 1 is none, a parameter is PReLU.
#include <cmath>
#include <stdexcept>

#include "host.h"

namespace {

// Calls visit(offset, count) for each vector of channel c, and sums what it adds to its SUMS accumulators.
// They are emptied after each plane, which keeps the rounding error of a long sum small.
template <int SUMS, class Visit> INLINE void sweep(const Tensor &x, Index c, double *sums, Visit visit) {
  Vec totals[SUMS + 1] = {};
  for (Index n = 0, area = x.area(); n < x.n; n++) {
    Vec plane[SUMS + 1] = {};
    Index start = (n * x.c + c) * area;
    each_vector(area, [&](Index i, Index count) __attribute__((always_inline)) {
      visit(start + i, count, plane);
    });
    UNROLL for (int s = 0; s < SUMS; s++) totals[s] += plane[s];
  }
  for (int s = 0; s < SUMS; s++) sums[s] = sum(totals[s]);
}
#define VISIT [=](Index i, Index count, [[maybe_unused]] Vec *sums) __attribute__((always_inline))

template <class Work> void each_channel(const Tensor &x, Work work) {
  run_shares(x.c, [&](Range channels) {
    for (Index c = channels.begin; c < channels.end; c++) work(c);
  });
}

// y = activation((x - mean) * scale + shift)
struct Channel {
  float mean, scale, shift, slope;
  INLINE Vec normal(Vec x) const { return (x - mean) * scale + shift; }
  INLINE Vec gate(Vec z, Vec value) const { return z > 0 ? value : value * slope; }
};

void forward(const Tensor &x, Index c, Channel f, float *y) {
  const float *in = x.data;
  sweep<0>(x, c, nullptr, VISIT {
    Vec z = f.normal(load(in + i, count));
    store(y + i, f.gate(z, z), count);
  });
}

struct Sums {
  double shift, scale, slope;  // the gradients of those fields of Channel
};

// The gradients with the mean and scale held fixed.
Sums backward(const Tensor &x, Index c, Channel f, const float *dy, float *dx) {
  const float *in = x.data;
  double totals[3];
  sweep<3>(x, c, totals, VISIT {
    Vec value = load(in + i, count), z = f.normal(value), grad = load(dy + i, count), dz = f.gate(z, grad);
    sums[0] += dz;
    sums[1] += dz * (value - f.mean);
    sums[2] += z > 0 ? Vec{} : grad * z;
    store(dx + i, dz * f.scale, count);
  });
  return {totals[0], totals[1], totals[2]};
}

// One slope for all channels, or one each.
struct Slopes {
  Tensor values;
  std::vector<double> grads;
  Slopes(Tensor values, const Tensor &x) : values(values), grads(x.c) {
    if (values.size() != 1 && values.size() != x.c) throw std::invalid_argument("shapes disagree");
  }
  float operator[](Index c) const { return values[c % values.size()]; }
  void write_grads(const Tensor &to) const {
    std::fill_n(to.data, to.size(), 0.f);
    for (size_t c = 0; c < grads.size(); c++) to[c % to.size()] += grads[c];
  }
};

// The inputs that all four BatchNorm kernels begin with. `settings` holds epsilon and the new batch's share
// in the running statistics.
struct Norm {
  Tensor x, gamma, beta, mean, variance;
  Slopes slopes;
  float epsilon, momentum;
  explicit Norm(const Tensors &args)
      : x(args[0]), gamma(args[1]), beta(args[2]), mean(args[4]), variance(args[5]), slopes(args[3], x),
        epsilon(args[6][0]), momentum(args[6][1]) {
    if (gamma.size() != x.c) throw std::invalid_argument("shapes disagree");
  }
  float inverse_deviation(Index c) const { return 1 / std::sqrt(variance[c] + epsilon); }
  Channel channel(Index c) const { return {mean[c], gamma[c] * inverse_deviation(c), beta[c], slopes[c]}; }
};

void norm_grad(const Tensors &args, bool batch_statistics) {
  Norm norm(args);
  const float *x = norm.x.data, *dy = args[7].data;
  float *dx = args[8].data;
  each_channel(norm.x, [&](Index c) {
    Channel f = norm.channel(c);
    Sums grads = backward(norm.x, c, f, dy, dx);
    double inverse = norm.inverse_deviation(c), size = norm.x.n * norm.x.area();
    args[9][c] = grads.scale * inverse, args[10][c] = grads.shift, norm.slopes.grads[c] = grads.slope;
    if (!batch_statistics) return;
    float by_mean = f.scale * grads.shift / size;
    float by_variance = f.scale * grads.scale * inverse * inverse / size;
    sweep<0>(norm.x, c, nullptr, VISIT {
      store(dx + i, load(dx + i, count) - by_mean - (load(x + i, count) - f.mean) * by_variance, count);
    });
  });
  norm.slopes.write_grads(args[11]);
}

}  // namespace

// (x, gamma, beta, slope, running mean, running variance, settings)
//   -> y, new running mean, new running variance, batch mean, batch variance
KERNEL(BatchNorm) {
  Norm running(args), batch(args);
  batch.mean = args[10], batch.variance = args[11];
  const float *x = batch.x.data;
  double size = batch.x.n * batch.x.area(), keep = 1 - running.momentum;
  each_channel(batch.x, [&](Index c) {
    double total, squares;
    sweep<1>(batch.x, c, &total, VISIT { sums[0] += load(x + i, count); });
    float mean = total / size;
    sweep<1>(batch.x, c, &squares, VISIT {
      Vec centred = load(x + i, count, mean) - mean;
      sums[0] += centred * centred;
    });
    batch.mean[c] = mean, batch.variance[c] = squares / size;
    forward(batch.x, c, batch.channel(c), args[7].data);
    args[8][c] = keep * running.mean[c] + running.momentum * mean;
    args[9][c] = keep * running.variance[c] + running.momentum * squares / std::max(size - 1, 1.);
  });
}

// (x, gamma, beta, slope, mean, variance, settings) -> y
KERNEL(FrozenNorm) {
  Norm norm(args);
  each_channel(norm.x, [&](Index c) { forward(norm.x, c, norm.channel(c), args[7].data); });
}

// (x, gamma, beta, slope, the mean and variance that were used, settings, dy) -> dx, dgamma, dbeta, dslope
KERNEL(BatchNormGrad) { norm_grad(args, true); }
KERNEL(FrozenNormGrad) { norm_grad(args, false); }

// (x, slope) -> y
KERNEL(Activate) {
  Slopes slopes(args[1], args[0]);
  each_channel(args[0], [&](Index c) { forward(args[0], c, {0, 1, 0, slopes[c]}, args[2].data); });
}

// (x, slope, dy) -> dx, dslope
KERNEL(ActivateGrad) {
  Slopes slopes(args[1], args[0]);
  each_channel(args[0], [&](Index c) {
    slopes.grads[c] = backward(args[0], c, {0, 1, 0, slopes[c]}, args[2].data, args[3].data).slope;
  });
  slopes.write_grads(args[4]);
}
