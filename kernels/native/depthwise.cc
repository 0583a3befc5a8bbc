// Convolution with one filter for each channel, on one channel a lane.
#include "conv.h"
#include "frame.h"

namespace depthwise {
namespace {

constexpr Index BAND_PIXELS = 1024, UNROLLED = 8;

// Some rows of y for one vector of channels of one image, and the rows of x under them in a frame of zeros.
// The pixels of x may lie `spread` apart there, which makes the input gradient a convolution too.
struct Band {
  const Conv conv;
  const Index spread_h = 1, spread_w = 1;
  const Index rows = std::clamp<Index>(BAND_PIXELS / conv.y.w, std::min<Index>(4, conv.y.h), conv.y.h);
  const Index height = (rows - 1) * conv.stride_h + (conv.w.h - 1) * conv.dilation_h + 1;
  const Index margin = std::max<Index>(-conv.left, 0);  // for pixels that the padding has cut off
  const Index width = margin + std::max(conv.left + conv.x.w * spread_w,
                                        (conv.y.w - 1) * conv.stride_w + (conv.w.w - 1) * conv.dilation_w + 1);
  std::vector<Index> pixels = grid(1, 0, rows, conv.stride_h * width, conv.y.w, conv.stride_w);
  const std::vector<Index> taps = grid(1, 0, conv.w.h, conv.dilation_h * width, conv.w.w, conv.dilation_w);
  const std::vector<Index> places = grid(1, 0, height, spread_h * width, conv.x.w, spread_w);
  Scratch frame{height * width}, y{rows * conv.y.w + UNROLLED}, w{conv.w.area()};
  Index top = INT64_MIN;  // the frame's first row, in x

  Index bands() const { return ceil_div(conv.y.h, rows); }
  Range pixels_of(Index band) const { return block_at(band * rows * conv.y.w, rows * conv.y.w, conv.y.area()); }
  const Vec *x() const { return frame + margin; }

  void read_x(Index n, Index c, Index band) {
    const Tensor &from = conv.x;
    if (Index next = band * rows * conv.stride_h - conv.top; std::exchange(top, next) != next)
      std::fill_n(+frame, height * width, Vec{});
    Index first = ceil_div(std::max<Index>(top, 0), spread_h);
    Index count = std::min(from.h, ceil_div(std::max<Index>(top + height, 0), spread_h)) - first;
    Vec *to = frame + (first * spread_h - top) * width + margin + conv.left;
    each_in_lanes(from.plane(n, c) + first * from.w, from.area(), from.c - c, count * from.w,
                  [to, at = places.data()](Index i, Vec v) { to[at[i]] = v; });
  }
};

void filter(const Conv &conv, Index spread_h, Index spread_w, bool flipped, Epilogue epilogue) {
  const Tensor &y = conv.y, &w = conv.w;
  Index groups = ceil_div(y.c, LANES), planes = groups * y.n;
  run_shares(planes * Band{conv, spread_h, spread_w}.bands(), [&](Range jobs) {
    Band band{conv, spread_h, spread_w};
    band.pixels.resize(band.pixels.size() + UNROLLED);
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Index n = job % planes / groups, c = job % groups * LANES, area = w.area();
      Range pixels = band.pixels_of(job / planes);
      band.read_x(n, c, job / planes);
      to_lanes(w.plane(c, 0), area, w.n - c, area, band.w + (flipped ? area - 1 : 0), flipped ? -1 : 1);
      const Vec *weights = band.w;
      const Index *taps = band.taps.data();
      for (Index p = 0; p < pixels.size(); p += UNROLLED) {
        const Vec *corner[UNROLLED];
        Vec total[UNROLLED];
        UNROLL for (int i = 0; i < UNROLLED; i++) corner[i] = band.x() + band.pixels[p + i], total[i] = Vec{};
        for (Index t = 0; t < area; t++)
          UNROLL for (int i = 0; i < UNROLLED; i++) total[i] += corner[i][taps[t]] * weights[t];
        UNROLL for (int i = 0; i < UNROLLED; i++) band.y[p + i] = total[i];
      }
      epilogue.write(y, c, n * y.c * y.area() + pixels.begin, pixels.size(), band.y);
    }
  });
}

}  // namespace

void write_y(const Conv &conv, Epilogue epilogue) { filter(conv, 1, 1, false, epilogue); }

void write_x(const Conv &c, Epilogue epilogue) {
  Index top = (c.w.h - 1) * c.dilation_h - c.top, left = (c.w.w - 1) * c.dilation_w - c.left;
  filter({c.y, c.w, c.x, 1, 1, c.dilation_h, c.dilation_w, top, left}, c.stride_h, c.stride_w, true, epilogue);
}

void write_w(const Conv &conv) {
  const Tensor &w = conv.w, &y = conv.y;
  run_shares(ceil_div(w.n, LANES), [&](Range groups) {
    Band band{conv};
    const Index *at = band.pixels.data();
    const Vec *dy = band.y;
    for (Index c = groups.begin * LANES; c < groups.end * LANES; c += LANES) {
      std::fill_n(+band.w, w.area(), Vec{});
      for (Index job = 0; job < band.bands() * y.n; job++) {
        Range pixels = band.pixels_of(job / y.n);
        band.read_x(job % y.n, c, job / y.n);
        to_lanes(y.plane(job % y.n, c) + pixels.begin, y.area(), y.c - c, pixels.size(), band.y);
        for (Index t = 0; t < w.area(); t++) {
          const Vec *from = band.x() + band.taps[t];
          Vec total[4] = {};
          Index p = 0;
          for (; p + 4 <= pixels.size(); p += 4)
            UNROLL for (int i = 0; i < 4; i++) total[i] += from[at[p + i]] * dy[p + i];
          for (; p < pixels.size(); p++) total[0] += from[at[p]] * dy[p];
          band.w[t] += total[0] + total[1] + total[2] + total[3];
        }
      }
      to_planes(w.plane(c, 0), w.area(), w.n - c, w.area(), band.w);
    }
  });
}

}  // namespace depthwise

const Method DEPTHWISE{depthwise::write_y, depthwise::write_x, depthwise::write_w};
