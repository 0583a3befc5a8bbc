// Convolution as a product with the matrix of image patches, which is read in place through index tables.
#include "conv.h"
#include "frame.h"
#include "matmul.h"

namespace direct {
namespace {

constexpr Index PIXELS = 192, DEPTH = 192;  // block sizes: a panel of either length takes a third of L1
constexpr Index PANELS_AT_ONCE = 64 / LANES;       // the panels that use a block of patches while it is in L2

// A padded copy of x. Element (pixel of y, tap of w) of the patch matrix is data[pixels[pixel] + taps[tap]].
struct Patches {
  const Frame frame;
  const Index plane = odd_lines(frame.area());
  Scratch memory{frame.c.x.n * frame.c.x.c * plane / LANES};
  float *const data = memory.floats();
  const std::vector<Index> pixels = frame.pixels(frame.c.x.n, frame.c.x.c * plane);
  const std::vector<Index> taps = frame.taps(frame.c.x.c, plane);

  Indexed from(Index pixel, Index tap) const { return {data, &pixels[pixel], &taps[tap], frame.c.bfloat16}; }

  explicit Patches(const Conv &conv) : frame{conv} {
    const Tensor x = conv.x;
    run_shares(x.n * x.c, [&](Range planes) {
      for (Index p = planes.begin; p < planes.end; p++) {
        const float *from = x.plane(0, p);
        float *to = data + p * plane + frame.row(0);
        bool padded = frame.area() != x.area();
        if (padded) std::fill_n(memory + p * plane / LANES, plane / LANES, Vec{});
        conv.with_channel(p % x.c, [=, width = frame.width, run = padded ? x.w : x.area()](auto change) INLINED {
          for (Index i = 0; i * run < x.area(); i++) copy(from + i * run, run, to + i * width, change);
        });
      }
    });
  }
};

// y as a (pixels x k) matrix.
Patches matrix_of_y(const Conv &c) {
  return Patches({c.y, {nullptr, c.y.c, c.y.c, 1, 1}, c.y, 1, 1, 1, 1, 0, 0, c.bfloat16});
}

// Some rows of x, for an input gradient that has fewer other jobs than threads. The pixels of y between two bands
// are multiplied for both.
struct Band {
  Range rows, pixels, frame;  // of x; of y, whose taps touch those; and all that these touch

  static Index count(const Conv &c, Index jobs) {
    return std::clamp<Index>(thread_count() / jobs, 1, ceil_div(c.x.h, 2 * c.w.h * c.dilation_h));
  }

  Band(const Frame &f, Index number, Index count) : rows(share(f.c.x.h, number, count)) {
    const Conv &c = f.c;
    Index top = c.top + rows.begin, bottom = c.top + rows.end, overhang = (c.w.h - 1) * c.dilation_h;
    Index first = std::min(ceil_div(std::max<Index>(top - overhang, 0), c.stride_h), c.y.h);
    pixels = {first * c.y.w, std::min(ceil_div(bottom, c.stride_h), c.y.h) * c.y.w};
    frame = {std::max<Index>(top - overhang, 0) * f.width, std::min(bottom + overhang, f.height) * f.width};
  }
};

// patches (pixels x taps) += y (pixels x k) * w (k x taps), for an x whose channels would not fill a vector,
// such as an image. The lanes run over the taps, and are added to their pixels one by one.
void write_narrow_x(const Conv &conv, Epilogue epilogue) {
  const Tensor &x = conv.x, &y = conv.y;
  Frame frame{conv};
  Patches source = matrix_of_y(conv);
  std::vector<Index> pixels = frame.pixels(1, 0), taps = frame.taps(x.c, frame.area());
  Index columns = taps.size();
  Scratch weights(ceil_div(columns, PANEL) * y.c * 2);
  for (Index k = 0; k < y.c; k++)
    each_vector(columns, [&](Index t, Index count) {
      weights[(t / PANEL * y.c + k) * 2 + t / LANES % 2] = load(conv.w.plane(k, 0) + t, count);
    });
  Index bands = Band::count(conv, x.n);
  run_shares(x.n * bands, [&](Range jobs) {
    Scratch memory(ceil_div(x.c * frame.area(), LANES));
    float *sums = memory.floats();
    Vec out[PIXELS * 2];
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Index n = job / bands;
      Band band(frame, job % bands, bands);
      for (Index c = 0; c < x.c; c++) std::fill_n(sums + c * frame.area() + band.frame.begin, band.frame.size(), 0.f);
      for (Index p = band.pixels.begin; p < band.pixels.end; p += PIXELS)
        for (Index t = 0; t < columns; t += PANEL) {
          Index count = std::min(PIXELS, band.pixels.end - p);
          multiply(source.from(n * y.area() + p, 0), weights + t / PANEL * y.c * 2, out, count, y.c,
                   columns - t, false);
          for (Index j = 0; j < std::min(PANEL, columns - t); j++) {
            const float *from = reinterpret_cast<float *>(out) + j;
            for (Index i = 0; i < count; i++) sums[taps[t + j] + pixels[p + i]] += from[i * PANEL];
          }
        }
      for (Index c = 0; c < x.c; c++)
        for (Index i = band.rows.begin; i < band.rows.end; i++)
          epilogue.write_row(x, c, (n * x.c * x.h + i) * x.w, x.w, sums + c * frame.area() + frame.row(i));
    }
  });
}

}  // namespace

// y (pixels x k) = patches (pixels x taps) * w (taps x k)
void write_y(const Conv &conv, Epilogue epilogue) {
  const Tensor &y = conv.y;
  Patches patches(conv);
  Index pixels = patches.pixels.size(), taps = patches.taps.size(), panels = ceil_div(y.c, PANEL);
  Scratch weights(panels * taps * 2);
  run_shares(ceil_div(y.c, LANES), [&](Range groups) {
    for (Index g = groups.begin; g < groups.end; g++)
      to_lanes(conv.w.plane(g * LANES, 0), taps, y.c - g * LANES, taps,
               weights + g / 2 * taps * 2 + g % 2, 2);
  });
  run_shares(ceil_div(pixels, PIXELS) * panels, [&](Range jobs) {
    Vec out[PANELS_AT_ONCE][PIXELS * 2];
    for (Index job = jobs.begin, count; job < jobs.end; job += count) {
      Range block = block_at(job / panels * PIXELS, PIXELS, pixels);
      Index first = job % panels;
      count = std::min({PANELS_AT_ONCE, panels - first, jobs.end - job});
      for (Index t = 0; t < taps; t += DEPTH)
        for (Index panel = first; panel < first + count; panel++)
          multiply(patches.from(block.begin, t), weights + (panel * taps + t) * 2, out[panel - first], block.size(),
                   std::min(DEPTH, taps - t), y.c - panel * PANEL, t > 0);
      for (Index v = 0, k = first * PANEL; v < 2 * count && k < y.c; v++, k += LANES)
        each_image(y.area(), y.c, block, [&](Index offset, Index p, Index size) {
          epilogue.write(y, k, offset, size, out[v / 2] + 2 * p + v % 2, 2);
        });
    }
  });
}

// For each tap, x (the pixels under that tap x c) += y (pixels x k) * w (k x c). Taps overlap, so a job sums
// one panel of channels of a few whole images, or of a band of one.
void write_x(const Conv &conv, Epilogue epilogue) {
  const Tensor &x = conv.x, &y = conv.y;
  if (x.c < LANES) return write_narrow_x(conv, epilogue);
  Frame frame{conv};
  Patches source = matrix_of_y(conv);
  Index group = ceil_div(PIXELS, y.area()), panels = ceil_div(x.c, PANEL), area = conv.w.area();
  std::vector<Index> pixels = frame.pixels(group, frame.area()), taps = frame.taps(1, 0);
  Index tap_step = odd_lines(y.c * PANEL) / LANES;
  Scratch weights(panels * area * tap_step);  // [panel][tap][k][2]
  run_shares(ceil_div(x.c, LANES), [&](Range groups) {
    for (Index g = groups.begin; g < groups.end; g++)
      for (Index k = 0; k < y.c; k++)
        to_lanes(conv.w.plane(k, g * LANES), area, x.c - g * LANES, area,
                 weights + g / 2 * area * tap_step + 2 * k + g % 2, tap_step);
  });
  Index bands = group > 1 ? 1 : Band::count(conv, x.n * panels);
  run_shares(ceil_div(x.n, group) * bands * panels, [&](Range jobs) {
    Scratch sums(2 * group * frame.area());
    Vec out[PIXELS * 2], *total[2] = {sums, sums + group * frame.area()};
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Range images = block_at(job / panels / bands * group, group, x.n);
      Band band(frame, job / panels % bands, bands);
      Index more = images.size() - 1, end = more ? images.size() * y.area() : band.pixels.end;
      Index panel = job % panels, width = x.c - panel * PANEL, vectors = vectors_for(width);
      for (Index v = 0; v < vectors; v++)
        std::fill_n(total[v] + band.frame.begin, more * frame.area() + band.frame.size(), Vec{});
      for (Index p = more ? 0 : band.pixels.begin; p < end; p += PIXELS)
        for (Index tap = 0; tap < area; tap++) {
          Index count = std::min(PIXELS, end - p);
          for (Index k = 0; k < y.c; k += DEPTH)
            multiply(source.from(images.begin * y.area() + p, k),
                     weights + (panel * area + tap) * tap_step + 2 * k, out, count, std::min(DEPTH, y.c - k),
                     width, k > 0);
          for (Index v = 0; v < vectors; v++) {
            Vec *to = total[v] + taps[tap];
            for (Index i = 0; i < count; i++) to[pixels[p + i]] += out[2 * i + v];
          }
        }
      for (Index v = 0, c = panel * PANEL; v < vectors; v++, c += LANES)
        for (Index n = 0; n < images.size(); n++) {
          Vec *image = total[v] + n * frame.area();
          for (Index i = band.rows.begin; i < band.rows.end; i++)
            for (Index j = 0, row = frame.row(i); j < x.w; j++) image[i * x.w + j] = image[row + j];
          Index first = band.rows.begin * x.w;
          epilogue.write(x, c, (images.begin + n) * x.c * x.area() + first, band.rows.size() * x.w, image + first);
        }
    }
  });
}

// w (taps x k) = transposed patches (taps x pixels) * y (pixels x k). Threads take panels of a large w, or
// each sum their own copy of a small one over their share of the pixels.
void write_w(const Conv &conv) {
  const Tensor &y = conv.y;
  Patches patches(conv);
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
          each_image(y.area(), y.c, block, [&](Index offset, Index i, Index count) {
            to_lanes(y.plane(0, k) + offset, y.area(), y.c - k, count, rows + 2 * i + v, 2);
          });
        multiply({patches.data, patches.taps.data(), &patches.pixels[p], conv.bfloat16}, rows,
                 total + panel * taps * 2, taps, block.size(), width, p > span.begin);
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

const Method DIRECT{direct::write_y, direct::write_x, direct::write_w};
