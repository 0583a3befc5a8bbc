// A convolution or a dense layer as out (pixels x k) = patches (pixels x taps) * weights (taps x k).
// The weights come packed as [panel][tap][2 vectors], in bfloat16 with two taps in each float.
#include "conv.h"
#include "matmul.h"
#include "steps.h"

namespace product {
namespace {

constexpr Index DEPTH = 4096 / LANES;                     // the taps of a panel that stay in L1
constexpr Index MOST_ROWS = 384, BLOCK_FLOATS = 8 << 10;   // of patches
constexpr Index BURST = 32;                                // taps between prefetches

// The sources lie side by side in each tap, and the gate scales their channels.
INLINE void read_patch(const Step &s, Pixel p, Index channels, float *to) {
  const View &first = s.sources[0];
  const Index left = p.x * s.stride_w - s.left, top = p.y * s.stride_h - s.top;
  const bool whole_rows = s.source_count == 1 && !s.gate.data && first.stride[2] == channels && s.dilation_w == 1 &&
                          left >= 0 && left + s.width <= first.w();
  for (Index i = 0, y = top; i < s.height; i++, y += s.dilation_h) {
    if (whole_rows && within(y, first.h())) {
      copy(first.at(p.n, y, left), s.width * channels, to), to += s.width * channels;
      continue;
    }
    for (Index j = 0, x = left; j < s.width; j++, x += s.dilation_w, to += channels) {
      if (!within(y, first.h()) || !within(x, first.w())) {
        each_vector(channels, [=](Index c, Index count) INLINED { store(to + c, Vec{}, count); });
        continue;
      }
      const float *gate = s.gate.data ? s.gate.at(p.n, 0, 0) : nullptr;
      for (Index k = 0, start = 0; k < s.source_count; start += s.sources[k++].c())
        each_vector(s.sources[k].c(), [=, from = s.sources[k].at(p.n, y, x)](Index c, Index count) INLINED {
          Vec v = load(from + c, count);
          store(to + start + c, gate ? v * load(gate + start + c, count) : v, count);
        });
    }
  }
}

// Some pixels' patches, and where their results go. The last pixel is repeated, to fill a group of rows.
struct Block {
  const Step &step;
  Index count;
  const float *rows[MOST_ROWS];
  Places<MOST_ROWS> places;
  Vec sums[MOST_ROWS * 2];
  Lookahead coming;
  Index lines;  // of `coming`, for each `BURST` taps of each group of rows

  Block(const Step &step, Index count) : step(step), count(count) {}
};

// The `taps` of one panel, whose weights are followed by the next ones'.
struct Slab {
  const Vec *weights;
  Range taps, channels;
  bool is_last, streams;
};

template <int HEIGHT, int VECTORS, bool PAIRS> void multiply_groups(Block &block, Slab slab, Range rows) {
  const Step &s = block.step;
  const Index depth = slab.taps.size(), c = slab.channels.begin, lanes = slab.channels.size() - (VECTORS - 1) * LANES;
  const Index ahead = slab.streams ? ceil_div(2 * BURST, ceil_div(block.count, ROWS)) : 0, lines = block.lines;
  const bool quick = slab.is_last && QuickFinish::covers(s), skips = s.skip.data;
  const Vec *next = slab.weights + 2 * depth;
  for (Index first = rows.begin; first < rows.end; first += HEIGHT) {
    const float *row[HEIGHT];
    Vec total[HEIGHT][VECTORS], *sums = block.sums + (slab.is_last && !slab.taps.begin ? 0 : 2 * first);
    UNROLL for (int i = 0; i < HEIGHT; i++) {
      row[i] = block.rows[first + i] + slab.taps.begin;
      UNROLL for (int v = 0; v < VECTORS; v++) total[i][v] = slab.taps.begin ? sums[2 * i + v] : Vec{};
    }
    for (Index k = 0; k < depth;) {
      for (Index line = 0; line < ahead; line++) __builtin_prefetch(next++, 0, 2);
      if (lines) block.coming.fetch(lines);
      const Index end = std::min(k + BURST, depth);
      do add_products<PAIRS>(total, row, k, slab.weights + 2 * k);
      while (++k < end);
    }
    float *const *out = block.places.out + first;
    const float *const *skip = block.places.skip + first;
    if (!quick) {
      UNROLL for (int i = 0; i < HEIGHT; i++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[2 * i + v] = total[i][v];
      if (slab.is_last) finish(s, slab.channels, sums, 2, out, skip, HEIGHT);
      continue;
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Index at = c + v * LANES, count = v + 1 < VECTORS ? LANES : lanes;
      const QuickFinish f(s, at, count);
      UNROLL for (int i = 0; i < HEIGHT; i++) total[i][v] = f.linear(total[i][v]);
      if (skips) UNROLL for (int i = 0; i < HEIGHT; i++) total[i][v] += load(skip[i] + at, count);
      UNROLL for (int i = 0; i < HEIGHT; i++) store(out[i] + at, f.activated(total[i][v]), count);
    }
  }
}

template <int VECTORS, bool PAIRS> void multiply_slab(Block &block, Slab slab) {
  const Index whole = (block.count + ROWS / 2 - 1) / ROWS * ROWS;
  multiply_groups<ROWS, VECTORS, PAIRS>(block, slab, {0, whole});
  if (whole < block.count) multiply_groups<ROWS / 2, VECTORS, PAIRS>(block, slab, {whole, block.count});
}

}  // namespace
}  // namespace product

void run_product(const Step &s) {
  using namespace product;
  const View &out = s.out, &first = s.sources[0];
  const Index channels = s.channels_in(), taps = s.height * s.width * channels;
  const Index depth = s.bfloat16 ? ceil_div(taps, 2) : taps, row_floats = odd_lines(depth);
  const bool is_plain = s.height * s.width == 1 && s.source_count == 1 && !s.gate.data && !s.top && !s.left &&
                        (out.h() - 1) * s.stride_h < first.h() && (out.w() - 1) * s.stride_w < first.w();
  // Every block reads all the weights. Where those do not stay in L2, it has more rows to repay that.
  const bool streams = depth * out.c() > CACHED_FLOATS / 4;
  const Index most = std::clamp<Index>(std::max(BLOCK_FLOATS, depth * out.c() / 2) / depth, 32, MOST_ROWS - 2 * ROWS);

  each_block(out.pixels(), most, ROWS, ceil_div(out.c(), PANEL), [&](Range pixels, Range panels) {
    const Index count = pixels.size();
    Scratch patches(is_plain && !s.bfloat16 ? 1 : ceil_div(count * row_floats + taps, LANES) + 2);
    Block block(s, count);
    each_run(out, pixels, [&](Pixel p, Index start, Index length) INLINED {
      block.places.set(start, length, s, p);
      const float *from = first.at(p.n, p.y * s.stride_h, p.x * s.stride_w);
      const Index across = s.stride_w * first.stride[2];
      for (Index i = start; i < start + length; i++, p.x++, from += across) {
        float *own = patches.floats() + i * row_floats;
        if (!is_plain) read_patch(s, p, channels, own);
        if (s.bfloat16) pair_neighbours(is_plain ? from : own, taps, own);
        block.rows[i] = is_plain && !s.bfloat16 ? from : own;
      }
    });
    for (Index i = count; i % ROWS; i++) {
      block.rows[i] = block.rows[i - 1], block.places.out[i] = block.places.out[i - 1];
      if (s.skip.data) block.places.skip[i] = block.places.skip[i - 1];
    }
    if (out.pixels() * (channels + out.c()) > 4 * CACHED_FLOATS && !streams) {
      const Range next = block_at(pixels.end, count, out.pixels());
      for (Index k = 0; first.pixels() == out.pixels() && k < s.source_count; k++)
        ask_for_pixels(block.coming, s.sources[k], next);
      if (s.skip.data) ask_for_pixels(block.coming, s.skip, next);
      ask_for_pixels(block.coming, out, next);
    }
    block.lines = ceil_div(block.coming.lines(), panels.size() * ceil_div(depth, BURST) * ceil_div(count, ROWS));
    for (Index panel = panels.begin; panel < panels.end; panel++)
      for (Index k = 0; k < depth; k += DEPTH) {
        const Slab slab{reinterpret_cast<const Vec *>(s.packed()) + (panel * depth + k) * 2, block_at(k, DEPTH, depth),
                        block_at(panel * PANEL, PANEL, out.c()), k + DEPTH >= depth, streams};
        const bool both = vectors_for(slab.channels.size()) == 2;
        if (s.bfloat16) (both ? multiply_slab<2, true> : multiply_slab<1, true>)(block, slab);
        else (both ? multiply_slab<2, false> : multiply_slab<1, false>)(block, slab);
      }
  });
}
