// BatchNorm, a shortcut and an activation in one visit to each channel, and their gradients.
#pragma once
#include <array>
#include <cmath>

#include "host.h"

namespace norm {

template <size_t COUNT> using Terms = std::array<Vec, COUNT>;
#define VISIT [=](Index i, Index count) INLINED

// Calls visit(offset, count) on the vectors of channel c, and sums the Terms that it returns. A plane's last vector
// overlaps the one before, so a visit must not read what it writes. Summing each plane apart keeps rounding small.
template <size_t COUNT, class Visit> INLINE auto sweep(const Tensor &x, Index c, Visit visit) {
  const Index area = x.area(), rest = area % LANES;
  IntVec fresh;
  for (Index i = 0; i < LANES; i++) fresh[i] = area < LANES ? i < rest : i >= LANES - rest;
  Terms<COUNT> totals{};
  for (Index n = 0; n < x.n; n++) {
    Terms<COUNT> plane{};
    Index i = (n * x.c + c) * area, end = i + area;
    for (; i + 2 * LANES <= end; i += 2 * LANES) {
      Terms<COUNT> first = visit(i, LANES), second = visit(i + LANES, LANES);
      UNROLL for (size_t s = 0; s != COUNT; s++) plane[s] += first[s] + second[s];
    }
    for (; i < end; i += LANES) {
      Terms<COUNT> last = area < LANES ? visit(i, area) : visit(std::min(i, end - LANES), LANES);
      UNROLL for (size_t s = 0; s != COUNT; s++) plane[s] += i + LANES <= end ? last[s] : fresh ? last[s] : Vec{};
    }
    UNROLL for (size_t s = 0; s != COUNT; s++) totals[s] += plane[s];
  }
  std::array<double, COUNT> sums;
  for (size_t s = 0; s != COUNT; s++) sums[s] = sum(totals[s]);
  return sums;
}

// Asks for the same place in the channel's next plane. The CPU foresees no such jump.
INLINE void fetch_ahead(const float *at, Index image) { __builtin_prefetch(at + image, 0, 2); }

// Whether no vectors overlap, so that a visit may read what it writes after all.
inline bool can_overwrite(const Tensor &x) { return x.area() % LANES == 0; }

// The mean and the biased variance of channel c.
inline std::pair<float, double> statistics(const Tensor &x, Index c) {
  const float *in = x.data;
  const Index image = x.c * x.area();
  double size = x.n * x.area();
  float mean = sweep<1>(x, c, VISIT { return fetch_ahead(in + i, image), Terms<1>{load(in + i, count)}; })[0] / size;
  auto squares = sweep<1>(x, c, VISIT {
    Vec centred = load(in + i, count) - mean;
    return Terms<1>{centred * centred};
  });
  return {mean, squares[0] / size};
}

// The mean of channel c plus its standard deviation.
inline float contrast(const Tensor &x, Index c, float least_variance) {
  auto [mean, variance] = statistics(x, c);
  return mean + std::sqrt(variance + least_variance);
}

// y = activation((x - mean) * scale + shift + skip), where `skip` may be null.
struct Channel {
  float mean, scale, shift, slope;
  const float *skip;

  INLINE Vec inner(Vec centred, Index i, Index count) const {
    Vec z = centred * scale + shift;
    return skip ? z + load(skip + i, count) : z;
  }
  // The activation's gradient. ReLU stops an infinite one too, such as that of a root after it.
  INLINE Vec gate(Vec z, Vec grad) const { return z > 0 ? grad : splat(slope) == 0 ? Vec{} : grad * slope; }
};

inline void forward(const Tensor &x, Index c, Channel f, float *y) {
  const float *in = x.data;
  sweep<0>(x, c, VISIT {
    Vec z = f.inner(load(in + i, count) - f.mean, i, count);
    store(y + i, activate(z, f.slope), count);
    return Terms<0>{};
  });
}

struct Sums {
  double shift, scale, slope;  // the gradients of those fields of Channel
};

// Writes dx, and dskip unless that is null. With `inverse_variance` other than 0, the mean and the variance are the
// batch's own, and so pass gradients on too.
inline Sums backward(const Tensor &x, Index c, Channel f, float inverse_variance, const float *dy, float *dx,
                     float *dskip) {
  const float *in = x.data;
  const Index image = x.c * x.area();
  auto [shift, scale, slope] = sweep<3>(x, c, VISIT {
    fetch_ahead(in + i, image), fetch_ahead(dy + i, image);
    Vec centred = load(in + i, count) - f.mean, z = f.inner(centred, i, count);
    Vec grad = load(dy + i, count), dz = f.gate(z, grad);
    if (dskip) store(dskip + i, dz, count);
    if (!inverse_variance) store(dx + i, dz * f.scale, count);
    return Terms<3>{dz, dz * centred, z > 0 ? Vec{} : grad * z};
  });
  if (inverse_variance) {
    float by_mean = shift / (x.n * x.area()), by_variance = scale * inverse_variance / (x.n * x.area());
    sweep<0>(x, c, VISIT {
      Vec centred = load(in + i, count) - f.mean, dz = f.gate(f.inner(centred, i, count), load(dy + i, count));
      store(dx + i, (dz - by_mean - centred * by_variance) * f.scale, count);
      return Terms<0>{};
    });
  }
  return {shift, scale, slope};
}

// For a matrix, such as a dense layer's output, on one channel a lane: writes each column's sum of value(offset,
// count), unless `sums` is null.
template <class Value> INLINE void sum_columns(const Tensor &x, float *sums, Value value) {
  constexpr Index ROWS = 128;  // that are summed apart, which keeps rounding small
  const Index blocks = ceil_div(x.n, ROWS), vectors = ceil_div(x.c, LANES);
  Scratch parts(blocks * vectors);
  run_each(blocks, [&](Index block) {
    Vec *own = parts + block * vectors;
    std::fill_n(own, vectors, Vec{});
    for (Index row = block * ROWS; row < std::min(x.n, (block + 1) * ROWS); row++)
      each_vector(x.c,
                  [=, start = row * x.c](Index c, Index count) INLINED { own[c / LANES] += value(start + c, count); });
  });
  for (Index i = vectors; i < blocks * vectors; i++) parts[i % vectors] += parts[i];
  if (sums) std::copy_n(parts.floats(), x.c, sums);
}

// Writes the sum of each channel of x, which is a bias's gradient.
inline void sum_channels(const Tensor &x, float *sums) {
  if (x.area() == 1)
    return sum_columns(x, sums, [in = x.data](Index i, Index count) INLINED { return load(in + i, count); });
  run_each(x.c, [&, in = x.data](Index c) {
    sums[c] = sweep<1>(x, c, VISIT { return Terms<1>{load(in + i, count)}; })[0];
  });
}

#undef VISIT
}  // namespace norm
