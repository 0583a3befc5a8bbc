// `PyramidRoIAlign` in nets/detection/roi_align.py, on one channel a lane.
#include <cmath>

#include "host.h"

namespace {

struct RoIAlignSettings {
  float bins, samples, per_area, aligned;  // a box of area 1 / per_area belongs to the finest level
};

struct Level {
  float scale, height, width, first_pixel;
};

// The inputs of both kernels: (all levels' pixels (n, c, p), boxes (n, r, 4), each Level, RoIAlignSettings).
class Bins {
 public:
  const Tensor pixels;
  const Index boxes, bins, taps;  // for each image, for each side of a box, and for each side of a bin

  explicit Bins(const Tensors &args) : Bins(args, record_of<RoIAlignSettings>(args[3])) {}
  Bins(const Tensors &args, RoIAlignSettings settings)
      : pixels(args[0]), boxes(args[1].c), bins(settings.bins), taps(2 * settings.samples), aligned_(settings.aligned) {
    const auto levels = records_of<Level>(args[2].data, args[2].size());
    const float per_octave = 0.5 / std::log(2.);
    for (const float *box = args[1].data; box < args[1].data + args[1].size(); box += 4) {
      float octave = std::log((box[2] - box[0]) * (box[3] - box[1]) * settings.per_area + 1e-6f) * per_octave;
      const Level &level = levels[Index(std::fmin(std::fmax(octave, 0), levels.size() - 1))];
      add_axis(box[1] * level.scale, box[3] * level.scale, level.height, level.width, level.first_pixel);
      add_axis(box[0] * level.scale, box[2] * level.scale, level.width, 1, 0);
    }
  }

  // Calls work(image, first channel, lanes in use, memory for all its pixels) on each vector of channels.
  template <class Work> void each_vector(Work work) const {
    Index vectors = ceil_div(pixels.c, LANES);
    run_each(pixels.n * vectors, [&](Index job) {
      Index c = job % vectors * LANES;
      work(job / vectors, c, std::min(LANES, pixels.c - c), Scratch(pixels.h));
    });
  }

  // Calls visit(offset in the output, its rows' taps, its columns' taps) for each bin of an image.
  template <class Visit> INLINE void each_bin(Index image, Visit visit) const {
    for (Index box = image * boxes; box < (image + 1) * boxes; box++)
      for (Index i = 0; i < bins; i++)
        for (Index j = 0; j < bins; j++)
          visit(((box * bins + i) * bins + j) * pixels.c, &taps_[(2 * box * bins + i) * taps],
                &taps_[((2 * box + 1) * bins + j) * taps]);
  }

  struct Tap {
    Index pixel;
    float weight;
  };

 private:
  // Appends the taps along one axis of a box. One that is NaN gets NaN weights, on pixels that exist.
  void add_axis(float low, float high, float length, Index step, Index first) {
    float start = aligned_ ? low - 0.5f : low, side = aligned_ ? high - low : std::max(high - low, 1.f);
    for (Index i = 0, samples = bins * taps / 2; i < samples; i++) {
      float position = std::clamp(start + side * float((i + 0.5) / samples), 0.f, length - 1);
      for (float pixel : {std::floor(position), std::floor(position) + 1})
        taps_.push_back({first + Index(std::fmin(pixel, length - 1)) * step,
                         (1 - std::abs(position - pixel)) * 2 / taps});
    }
  }

  const bool aligned_;
  std::vector<Tap> taps_;  // [box][rows, then columns][bin][tap]
};

}  // namespace

// (the inputs) -> (n r, bins bins c)
KERNEL(RoIAlign, 5) {
  Bins bins(args);
  bins.each_vector([&, x = bins.pixels](Index n, Index c, Index count, Vec *values) {
    to_lanes(x.plane(n, c), x.h, count, x.h, values);
    bins.each_bin(n, [&](Index at, const Bins::Tap *rows, const Bins::Tap *columns) {
      Vec total{};
      for (Index i = 0; i < bins.taps; i++) {
        Vec line{};
        for (Index j = 0; j < bins.taps; j++) line += values[rows[i].pixel + columns[j].pixel] * columns[j].weight;
        total += line * rows[i].weight;
      }
      store(args[4].data + at + c, total, count);
    });
  });
}

// (the inputs, dy) -> the pixels' gradient
KERNEL(RoIAlignGrad, 6) {
  Bins bins(args);
  bins.each_vector([&, dx = args[5]](Index n, Index c, Index count, Vec *sums) {
    std::fill_n(sums, dx.h, Vec{});
    bins.each_bin(n, [&](Index at, const Bins::Tap *rows, const Bins::Tap *columns) {
      Vec grad = load(args[4].data + at + c, count);
      for (Index i = 0; i < bins.taps; i++)
        for (Index j = 0; j < bins.taps; j++)
          sums[rows[i].pixel + columns[j].pixel] += grad * (rows[i].weight * columns[j].weight);
    });
    to_planes(dx.plane(n, c), dx.h, count, dx.h, sums);
  });
}
