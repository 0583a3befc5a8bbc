// 1x1 convolution at stride 1: y (k x pixels) = w (k x c) * x (c x pixels), on one pixel a lane. Tensors and
// weights lie in that order already, so nothing is transposed and the weights are read in place.
#include "conv.h"
#include "frame.h"
#include "matmul.h"

namespace pointwise {
namespace {

constexpr Index BLOCK_FLOATS = 32 << 10;  // of x, which then stays in L2

// One thread's copy of some pixels of x, in panels.
struct Block {
  const Conv conv;
  const Index most, area = conv.x.area(), step = odd_lines(conv.x.c * PANEL) / LANES;
  Scratch panels{most * step};  // [panel][c][2]
  Range pixels{};
  std::vector<Index> starts{};  // of each panel in y, or -1 if it is not whole within one image

  Range panel(Index i) const { return block_at(pixels.begin + i * PANEL, PANEL, pixels.end); }

  void read(Range next) {
    const Tensor x = conv.x;
    pixels = next;
    starts.assign(ceil_div(pixels.size(), PANEL), -1);
    std::vector<Index> from(starts);
    for (size_t i = 0; i < starts.size(); i++) {
      float *to = panels.floats() + i * step * LANES;
      if (panel(i).size() < PANEL) std::fill_n(to, x.c * PANEL, 0.f);
      each_image(area, x.c, panel(i), [&](Index offset, Index lane, Index count) {
        if (count == PANEL) from[i] = offset, starts[i] = offset / (x.c * area) * conv.y.c * area + offset % area;
        for (Index c = 0; count < PANEL && c < x.c; c++)
          conv.with_channel(c, [&](auto change) INLINED {
            copy(x.data + offset + c * area, count, to + c * PANEL + lane, change);
          });
      });
    }
    for (Index c = 0, count = from.size(), step = this->step; c < x.c; c++) {
      const float *plane = x.plane(0, c);
      Vec *to = panels + 2 * c;
      conv.with_channel(c, [&](auto change) INLINED {
        for (Index i = 0; i < count; i++, to += step)
          if (Index at = from[i]; at >= 0) {
            __builtin_prefetch(plane + at + 4 * area);
            to[0] = change(load(plane + at)), to[1] = change(load(plane + at + LANES));
          }
      });
    }
  }

  // `count` channels of y from k on, with `weights` at their first row.
  void write(Indexed weights, Index k, Index count, Epilogue epilogue) const {
    const Tensor out = conv.y;
    const float *y = out.plane(0, k);
    const float *skip = epilogue.skip.data ? epilogue.skip.plane(0, k) : nullptr;
    const Index area = out.area();
    for (size_t i = 0; i < starts.size(); i++) {
      Index start = starts[i];
      for (Index row = 0; row < count; row++) {
        __builtin_prefetch(y + start + row * area + PANEL - 1, 1);
        if (skip) __builtin_prefetch(skip + start + row * area + PANEL - 1);
      }
      Vec sums[ROWS * 2];
      multiply(weights, panels + i * step, sums, count, conv.x.c, PANEL, false);
      auto put = [&](Index offset, Index lane, Index size) INLINED {
        for (Index row = 0; row < count; row++)
          epilogue.write_row(out, k + row, offset, size, reinterpret_cast<float *>(sums + 2 * row) + lane);
      };
      if (start >= 0) put(start, 0, PANEL);
      else each_image(area, conv.y.c, panel(i), put);
    }
  }
};

// Threads share out blocks of pixels, and a block's channels too if the blocks are few.
void product(const Conv &conv, Indexed weights, Epilogue epilogue) {
  const Tensor &y = conv.y;
  Index pixels = y.n * y.area(), panels = ceil_div(pixels, PANEL), groups = ceil_div(y.c, ROWS);
  Index blocks = ceil_div(panels, std::clamp<Index>(BLOCK_FLOATS / conv.x.c / PANEL, 4, 32));
  Index splits = std::min(ceil_div(4 * thread_count() - 3, blocks), groups);
  run_shares(blocks * splits, [&](Range jobs) {
    Block block{conv, ceil_div(panels, blocks)};
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Range span = share(panels, job / splits, blocks), mine = share(groups, job % splits, splits);
      if (job == jobs.begin || job % splits == 0) block.read({span.begin * PANEL, std::min(span.end * PANEL, pixels)});
      for (Index k = mine.begin * ROWS; k < mine.end * ROWS; k += ROWS) {
        Index count = std::min<Index>(ROWS, y.c - k);
        block.write(weights.from(k, 0), k, count, epilogue);
      }
    }
  });
}

}  // namespace

void write_y(const Conv &conv, Epilogue epilogue) { product(conv, Plain{conv.w}.matrix(conv.bfloat16), epilogue); }

void write_x(const Conv &conv, Epilogue epilogue) {
  product({conv.y, {}, conv.x}, Transposed(conv.w).matrix(conv.bfloat16), epilogue);
}

}  // namespace pointwise

const Method POINTWISE{pointwise::write_y, pointwise::write_x, [](const Conv &conv) { DIRECT.write_w(conv); }};
