// Convolution with one filter for each channel, on one channel a lane.
#include "conv.h"
#include "frame.h"

namespace depthwise {
namespace {

// One vector of channels of one image: x in its padded frame, y, and the filters.
struct Lanes {
  const Conv conv;
  const Frame frame{conv};
  const std::vector<Index> pixels = frame.pixels(1, 0), taps = frame.taps(1, 0);
  Scratch x{frame.area()}, y{conv.y.area()}, w{conv.w.area()};

  void read_x(Index n, Index c) {
    const Tensor &from = conv.x;
    std::fill_n(+x, frame.area(), Vec{});
    for (Index i = 0; i < from.h; i++)
      to_lanes(from.plane(n, c) + i * from.w, from.area(), from.c - c, from.w, x + frame.row(i));
  }
  void read_y(Index n, Index c) {
    to_lanes(conv.y.plane(n, c), conv.y.area(), conv.y.c - c, conv.y.area(), y);
  }
  void read_w(Index c) { to_lanes(conv.w.plane(c, 0), conv.w.area(), conv.w.n - c, conv.w.area(), w); }
};

// Calls work(lanes, image, first channel) with the filters read.
template <class Work> void each_job(const Conv &conv, Work work) {
  run_shares(ceil_div(conv.x.c, LANES) * conv.x.n, [&](Range jobs) {
    Lanes lanes{conv};
    for (Index job = jobs.begin; job < jobs.end; job++) {
      lanes.read_w(job / conv.x.n * LANES);
      work(lanes, job % conv.x.n, job / conv.x.n * LANES);
    }
  });
}

}  // namespace

void write_y(const Conv &conv, Finish finish) {
  const Tensor &y = conv.y;
  each_job(conv, [&](Lanes &lanes, Index n, Index c) {
    lanes.read_x(n, c);
    auto finished = finish.at(c, y.c);
    for (Index p = 0; p < y.area(); p++) {
      Vec total{};
      for (Index t = 0; t < conv.w.area(); t++)
        total += lanes.x[lanes.pixels[p] + lanes.taps[t]] * lanes.w[t];
      lanes.y[p] = finished(total);
    }
    to_planes(y.plane(n, c), y.area(), y.c - c, y.area(), lanes.y);
  });
}

void write_x(const Conv &conv, const float *bias) {
  const Tensor &x = conv.x;
  each_job(conv, [&](Lanes &lanes, Index n, Index c) {
    lanes.read_y(n, c);
    std::fill_n(+lanes.x, lanes.frame.area(), load_bias(bias, c, x.c));
    for (Index t = 0; t < conv.w.area(); t++) {
      Vec weight = lanes.w[t], *to = lanes.x + lanes.taps[t];
      for (Index p = 0; p < conv.y.area(); p++) to[lanes.pixels[p]] += lanes.y[p] * weight;
    }
    for (Index i = 0; i < x.h; i++)
      to_planes(x.plane(n, c) + i * x.w, x.area(), x.c - c, x.w, lanes.x + lanes.frame.row(i));
  });
}

void write_w(const Conv &conv) {
  const Tensor &w = conv.w;
  run_shares(ceil_div(w.n, LANES), [&](Range groups) {
    Lanes lanes{conv};
    for (Index c = groups.begin * LANES; c < groups.end * LANES; c += LANES) {
      std::fill_n(+lanes.w, w.area(), Vec{});
      for (Index n = 0; n < conv.x.n; n++) {
        lanes.read_x(n, c);
        lanes.read_y(n, c);
        for (Index t = 0; t < w.area(); t++) {
          Vec total{}, *from = lanes.x + lanes.taps[t];
          for (Index p = 0; p < conv.y.area(); p++) total += from[lanes.pixels[p]] * lanes.y[p];
          lanes.w[t] += total;
        }
      }
      to_planes(w.plane(c, 0), w.area(), w.n - c, w.area(), lanes.w);
    }
  });
}

}  // namespace depthwise

const Method DEPTHWISE{depthwise::write_y, depthwise::write_x, depthwise::write_w};
