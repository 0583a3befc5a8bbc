// LayerNorm over the last axis, and `ChannelNorm` in nets/restoration/nafnet.py. Both run on one pixel a lane: x is
// seen as (images, channels, pixels) or, for the first, as (rows, channels), which is transposed as it is read.
#include "host.h"

namespace layer_norm {
namespace {

struct Settings {
  float epsilon, channels_last, channels;
};

// One thread's vector of pixels, with all its channels.
struct Pixels {
  const Settings settings;
  const Index channels, images, area;
  Scratch normal{channels};
  Index offset = 0, lanes = 0;

  Pixels(Tensor x, Settings settings)
      : settings(settings), channels(settings.channels), images(settings.channels_last ? 1 : x.n),
        area(x.size() / channels / images) {}
  Index vectors() const { return images * ceil_div(area, LANES); }

  void read(const float *from, Vec *to) const {
    if (settings.channels_last) return to_lanes(from + offset, channels, lanes, channels, to);
    for (Index c = 0; c < channels; c++) to[c] = load(from + offset + c * area, lanes);
  }
  template <class Get> INLINE void write(float *to, Get get) const {
    if (settings.channels_last) return each_in_planes(to + offset, channels, lanes, channels, get);
    for (Index c = 0; c < channels; c++) store(to + offset + c * area, get(c), lanes);
  }

  // Fills `normal` for a vector of x, and returns one over its deviation.
  Vec normalise(const float *x, Index number) {
    const Index each = ceil_div(area, LANES), first = number % each * LANES;
    lanes = std::min(LANES, area - first);
    offset = settings.channels_last ? first * channels : number / each * channels * area + first;
    read(x, normal);
    Vec mean{}, variance{}, *own = normal;
    for (Index c = 0; c < channels; c++) mean += own[c];
    mean /= float(channels);
    for (Index c = 0; c < channels; c++) own[c] -= mean, variance += own[c] * own[c];
    const Vec inverse = 1 / root(variance / float(channels) + settings.epsilon);
    for (Index c = 0; c < channels; c++) own[c] *= inverse;
    return inverse;
  }
};

}  // namespace
}  // namespace layer_norm

// (x, gamma, beta, settings) -> y
KERNEL(LayerNorm, 5) {
  using namespace layer_norm;
  const Settings settings = record_of<Settings>(args[3]);
  run_shares(Pixels(args[0], settings).vectors(), [&](Range mine) {
    Pixels pixels(args[0], settings);
    const Vec *normal = pixels.normal;
    for (Index number = mine.begin; number < mine.end; number++) {
      pixels.normalise(args[0].data, number);
      pixels.write(args[4].data, [=, gamma = args[1].data, beta = args[2].data](Index c) INLINED {
        return normal[c] * gamma[c] + beta[c];
      });
    }
  });
}

// (the same, dy) -> the gradients of the first three
KERNEL(LayerNormGrad, 8) {
  using namespace layer_norm;
  const Settings settings = record_of<Settings>(args[3]);
  const Index channels = args[1].size(), vectors = Pixels(args[0], settings).vectors();
  const Index parts = std::min(vectors, thread_count() == 1 ? 1 : 2 * thread_count());
  std::vector<double> sums(parts * channels * 2);
  run_parts(parts, [&, gamma = args[1].data](Index part) {
    Pixels pixels(args[0], settings);
    Scratch memory(3 * channels);
    Vec *dy = memory, *totals = dy + channels;
    const Vec *normal = pixels.normal;
    std::fill_n(totals, 2 * channels, Vec{});
    const Range mine = share(vectors, part, parts);
    for (Index number = mine.begin; number < mine.end; number++) {
      const Vec inverse = pixels.normalise(args[0].data, number);
      pixels.read(args[4].data, dy);
      Vec by_mean{}, by_variance{};
      for (Index c = 0; c < channels; c++) {
        totals[2 * c] += dy[c] * normal[c], totals[2 * c + 1] += dy[c];
        dy[c] *= gamma[c], by_mean += dy[c], by_variance += dy[c] * normal[c];
      }
      by_mean /= float(channels), by_variance /= float(channels);
      pixels.write(args[5].data,
                   [=](Index c) INLINED { return (dy[c] - by_mean - normal[c] * by_variance) * inverse; });
    }
    for (Index i = 0; i < 2 * channels; i++) sums[part * channels * 2 + i] = sum(totals[i]);
  });
  for (Index i = 2 * channels; i < Index(sums.size()); i++) sums[i % (2 * channels)] += sums[i];
  for (Index c = 0; c < channels; c++) args[6][c] = sums[2 * c], args[7][c] = sums[2 * c + 1];
}
