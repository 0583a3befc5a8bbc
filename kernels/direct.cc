// Convolution as a product with the matrix of image patches, which is read in place through index tables.
#include "conv.h"
#include "matmul.h"

namespace direct {
namespace {

constexpr Index PIXELS = 192, DEPTH = 192;  // block sizes: a panel of either length takes a third of L1

// Room for a padded tensor, in which element (pixel of y, tap of w) of the patch matrix is
// data[pixels[pixel] + taps[tap]].
struct Patches {
  const Conv conv;
  const Index height, width, plane;
  Scratch memory;
  float *const data;
  std::vector<Index> pixels, taps;

  explicit Patches(const Conv &c)
      : conv(c),
        height(std::max(c.top + c.x.h, (c.y.h - 1) * c.stride_h + (c.w.h - 1) * c.dilation_h + 1)),
        width(std::max(c.left + c.x.w, (c.y.w - 1) * c.stride_w + (c.w.w - 1) * c.dilation_w + 1)),
        plane((ceil_div(height * width, 16) | 1) * 16),  // odd in cache lines, or channels evict each other
        memory(c.x.n * c.x.c * plane / LANES),
        data(memory.floats()),
        pixels(grid(c.y.n, c.x.c * plane, c.y.h, c.stride_h * width, c.y.w, c.stride_w)),
        taps(grid(c.w.c, plane, c.w.h, c.dilation_h * width, c.w.w, c.dilation_w)) {}

  static std::vector<Index> grid(Index planes, Index plane, Index rows, Index row, Index columns, Index column) {
    std::vector<Index> offsets(planes * rows * columns);
    Index *next = offsets.data();
    for (Index p = 0; p < planes; p++)
      for (Index i = 0; i < rows; i++)
        for (Index j = 0; j < columns; j++) *next++ = p * plane + i * row + j * column;
    return offsets;
  }

  float *row(Index p, Index i) const { return data + p * plane + (conv.top + i) * width + conv.left; }

  void read_x() const {
    const Tensor &x = conv.x;
    run_shares(x.n * x.c, [&](Range planes) {
      for (Index p = planes.begin; p < planes.end; p++) {
        if (height * width == x.area()) {
          std::copy_n(x.plane(0, p), x.area(), row(p, 0));
          continue;
        }
        std::fill_n(data + p * plane, plane, 0.f);
        for (Index i = 0; i < x.h; i++) std::copy_n(x.plane(0, p) + i * x.w, x.w, row(p, i));
      }
    });
  }
};

// Calls visit(address in channel k, offset in the block, count) for each image that `pixels` touches.
template <class Visit> void each_image(const Tensor &y, Range pixels, Index k, Visit visit) {
  for (Index p = pixels.begin, count; p < pixels.end; p += count) {
    count = std::min(pixels.end - p, y.area() - p % y.area());
    visit(y.plane(p / y.area(), k) + p % y.area(), p - pixels.begin, count);
  }
}

Range block_at(Index begin, Index size, Index end) { return {begin, std::min(begin + size, end)}; }

}  // namespace

// y (pixels x k) = patches (pixels x taps) * w (taps x k)
void write_y(const Conv &conv, const float *bias) {
  const Tensor &y = conv.y;
  Patches patches(conv);
  patches.read_x();
  Index pixels = patches.pixels.size(), taps = patches.taps.size(), panels = ceil_div(y.c, PANEL);
  Scratch weights(panels * taps * 2);
  run_shares(ceil_div(y.c, LANES), [&](Range groups) {
    for (Index g = groups.begin; g < groups.end; g++)
      to_lanes(conv.w.plane(g * LANES, 0), taps, y.c - g * LANES, taps, weights + g / 2 * taps * 2 + g % 2, 2);
  });
  run_shares(ceil_div(pixels, PIXELS) * panels, [&](Range jobs) {
    Vec out[PIXELS * 2];
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Range block = block_at(job / panels * PIXELS, PIXELS, pixels);
      Index panel = job % panels, width = y.c - panel * PANEL;
      for (Index t = 0; t < taps; t += DEPTH)
        multiply({patches.data, &patches.pixels[block.begin], &patches.taps[t]}, weights + (panel * taps + t) * 2,
                 out, block.size(), std::min(DEPTH, taps - t), width, t > 0);
      for (Index v = 0, k = panel * PANEL; v < vectors_for(width); v++, k += LANES) {
        Vec shift = bias ? load(bias + k, std::min(LANES, y.c - k)) : Vec{};
        for (Index p = 0; p < block.size(); p++) out[2 * p + v] += shift;
        each_image(y, block, k, [&](float *to, Index p, Index count) {
          to_planes(to, y.area(), y.c - k, count, out + 2 * p + v, 2);
        });
      }
    }
  });
}

// patches (pixels x taps) += y (pixels x k) * w (k x taps). Patches overlap, so threads take whole images
// or whole channels of x.
void write_x(const Conv &conv, const float *bias) {
  const Tensor &x = conv.x, &y = conv.y;
  Patches patches(conv), source({y, {nullptr, y.c, y.c, 1, 1}, y, 1, 1, 1, 1, 0, 0});
  source.read_x();
  Index area = conv.w.area(), threads = thread_count();
  bool by_image = x.c < threads || (x.n % threads == 0 && y.n * y.area() > x.c * area);
  run_shares(by_image ? x.n : x.c, [&](Range mine) {
    Range images = by_image ? mine : Range{0, x.n}, channels = by_image ? Range{0, x.c} : mine;
    Index first = channels.begin * area, taps = channels.size() * area;
    Scratch weights(ceil_div(taps, PANEL) * y.c * 2);
    for (Index k = 0; k < y.c; k++)
      each_vector(taps, [&](Index t, Index count) {
        weights[(t / PANEL * y.c + k) * 2 + t / LANES % 2] = load(conv.w.plane(k, 0) + first + t, count);
      });
    for (Index n = images.begin; n < images.end; n++)
      for (Index c = channels.begin; c < channels.end; c++)
        std::fill_n(patches.data + (n * x.c + c) * patches.plane, patches.plane, bias ? bias[c] : 0.f);
    Vec out[PIXELS * 2];
    for (Index p = images.begin * y.area(); p < images.end * y.area(); p += PIXELS) {
      Index pixels = std::min(PIXELS, images.end * y.area() - p);
      for (Index t = 0; t < taps; t += PANEL) {
        for (Index k = 0; k < y.c; k += DEPTH)
          multiply({source.data, &source.pixels[p], &source.taps[k]}, weights + (t / PANEL * y.c + k) * 2, out,
                   pixels, std::min(DEPTH, y.c - k), taps - t, k > 0);
        for (Index j = 0; j < std::min(PANEL, taps - t); j++) {
          float *to = patches.data + patches.taps[first + t + j];
          const float *from = reinterpret_cast<float *>(out) + j;
          const Index *at = &patches.pixels[p];
          _Pragma("GCC unroll 4") for (Index i = 0; i < pixels; i++) to[at[i]] += from[i * PANEL];
        }
      }
    }
    for (Index n = images.begin; n < images.end; n++)
      for (Index c = channels.begin; c < channels.end; c++)
        for (Index i = 0; i < x.h; i++) std::copy_n(patches.row(n * x.c + c, i), x.w, x.plane(n, c) + i * x.w);
  });
}

// w (taps x k) = transposed patches (taps x pixels) * y (pixels x k). Threads take panels of a large w, or
// each sum their own copy of a small one over their share of the pixels.
void write_w(const Conv &conv) {
  const Tensor &y = conv.y;
  Patches patches(conv);
  patches.read_x();
  Index pixels = patches.pixels.size(), taps = patches.taps.size(), panels = ceil_div(y.c, PANEL);
  Index parts = std::min(thread_count(), pixels), size = panels * taps * 2;
  Index copies = pixels > taps || panels < parts ? parts : 1;
  Scratch sums(copies * size);
  run_parts(parts, [&](Index part) {
    Range span = copies > 1 ? share(pixels, part, parts) : Range{0, pixels};
    Range mine = copies > 1 ? Range{0, panels} : share(panels, part, parts);
    Vec rows[PIXELS * 2], *total = sums + part % copies * size;
    for (Index p = span.begin; p < span.end; p += PIXELS)
      for (Index panel = mine.begin; panel < mine.end; panel++) {
        Range block = block_at(p, PIXELS, span.end);
        Index width = y.c - panel * PANEL;
        for (Index v = 0, k = panel * PANEL; v < vectors_for(width); v++, k += LANES)
          each_image(y, block, k, [&](float *from, Index i, Index count) {
            to_lanes(from, y.area(), y.c - k, count, rows + 2 * i + v, 2);
          });
        multiply({patches.data, patches.taps.data(), &patches.pixels[p]}, rows, total + panel * taps * 2, taps,
                 block.size(), width, p > span.begin);
      }
  });
  run_shares(ceil_div(y.c, LANES), [&](Range groups) {
    for (Index g = groups.begin; g < groups.end; g++) {
      Vec *total = sums + g / 2 * taps * 2 + g % 2;
      for (Index copy = 1; copy < copies; copy++)
        for (Index t = 0; t < taps; t++) total[2 * t] += total[copy * size + 2 * t];
      to_planes(conv.w.plane(g * LANES, 0), taps, y.c - g * LANES, taps, total, 2);
    }
  });
}

}  // namespace direct
