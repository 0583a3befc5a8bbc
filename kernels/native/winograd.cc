// 3x3 convolution on 4x4 output tiles. Once transformed, it is 36 independent matrix products, one a "point".
//
// A strip is one row of tiles, or a piece of a long one, counted through the whole batch; a chunk is as many
// strips as suit the cache.
// Large maps: weights are transformed once, and threads share out the chunks.
// Small maps with many channels: all tiles make one chunk, threads share out the output channels, and each
// block of weights is transformed just before its only use.
//
// The transforms magnify rounding about tenfold. In bfloat16 that is harmless noise in a gradient, but too much
// for an output, so only gradients use it.
#include "winograd.h"

#include "conv.h"
#include "lookahead.h"
#include "matmul.h"

namespace winograd {
namespace {

constexpr Index CHUNK_TILES = 40, MOST_TILES = 120, DEPTH = 64;

// The distance between points that hold this many vectors.
constexpr Index spaced(Index vectors) { return odd_lines(vectors * LANES) / LANES; }

// What shares a float in bfloat16: neighbouring vectors of channels, or neighbouring tiles.
enum Pairing { NOTHING, CHANNELS, TILES };

struct Plan {
  Tensor in, out;
  Index top, left;
  Pairing pairing;
  const Pending *pending = nullptr;
  Index down = ceil_div(out.h, 4), pieces = ceil_div(out.w, 4 * MOST_TILES);
  Index across = ceil_div(out.w, 4 * pieces), strips = out.n * down * pieces;
  Index panels = ceil_div(out.c, PANEL), blocks = ceil_div(in.c, DEPTH);
  bool small = strips * across <= std::min(out.c, MOST_TILES);
  Index chunk = small ? strips : std::max<Index>(CHUNK_TILES / across, 1), tiles = chunk * across;
  Index parts = std::min(thread_count(), small ? panels : strips);
  Index weight_step = spaced(std::min(in.c, DEPTH) * 2), weight_block = 36 * weight_step;

  Range strips_of(Index part) const { return small ? Range{0, strips} : share(strips, part, parts); }
  Range panels_of(Index part) const { return small ? share(panels, part, parts) : Range{0, panels}; }
  Index depth(Index block) const { return std::min(DEPTH, in.c - block * DEPTH); }
  Index width(Index panel) const { return out.c - panel * PANEL; }
  // The float that holds a channel of the input, and how many hold the first `count`.
  Index slot(Index c) const { return pairing == CHANNELS ? c / PANEL * LANES + c % LANES : c; }
  Index slots(Index count) const {
    return pairing == CHANNELS ? count / PANEL * LANES + std::min(count % PANEL, LANES) : count;
  }
};

// One thread's view of the current chunk, in the transformed domain.
struct Chunk {
  const Plan &plan;
  Range strips{};
  Index in_step = spaced(ceil_div(plan.in.c, LANES) * plan.tiles), out_step = spaced(plan.tiles * 2);
  Scratch in{36 * in_step};    // [point][vector of channels][tile]
  Scratch out{36 * out_step};  // [point][tile][2]: one panel
  Scratch band{(4 * std::min(plan.chunk, plan.down) + 2) * (4 * plan.across + 2)};  // image rows
  std::vector<Index> tile_at, channel_at;  // index tables of `in`

  explicit Chunk(const Plan &plan) : plan(plan) {
    for (Index t = 0; t < plan.tiles; t++) tile_at.push_back(t * LANES);
    for (Index c = 0; c < plan.in.c; c++) channel_at.push_back(c / LANES * plan.tiles * LANES + c % LANES);
  }

  Index tiles() const { return ceil_div(strips.size() * plan.across, plan.pairing == TILES ? 2 : 1); }
  const float *point(Index p) const { return in.floats() + p * in_step * LANES; }

  // Calls visit(image, rows of tiles, their first column of pixels, their first tile in the chunk) for each
  // rectangle of tiles in the chunk.
  template <class Visit> INLINE void each_rectangle(Visit visit) const {
    for (Index s = strips.begin, count; s < strips.end; s += count) {
      Index row = s / plan.pieces % plan.down;
      count = plan.pieces > 1 ? 1 : std::min(strips.end - s, plan.down - row);
      visit(s / plan.pieces / plan.down, Range{row, row + count}, s % plan.pieces * 4 * plan.across,
            (s - strips.begin) * plan.across);
    }
  }

  // Transforms one vector of channels of `from` into to[point * step + tile * tile_step].
  template <class T, bool PAIRS>
  void read(const Tensor &from, Index channel, Index top, Index left, Vec *to, Index step, Index tile_step) {
    PendingOf<Vec> f;
    const Pending *pending = &from == &plan.in ? plan.pending : nullptr;
    for (Index i = 0; pending && i < std::min(LANES, from.c - channel); i++) {
      const Pending &own = pending[channel + i];
      f.mean[i] = own.mean, f.scale[i] = own.scale, f.shift[i] = own.shift, f.slope[i] = own.slope;
    }
    each_rectangle([&](Index image, Range rows, Index start, Index tile) {
      Index first = std::clamp<Index>(4 * rows.begin - top, 0, from.h);
      Index height = std::clamp<Index>(4 * (rows.end - 1) + T::IN - top, 0, from.h) - first;
      Index edge = std::clamp<Index>(start - left, 0, from.w);
      Index w = std::clamp<Index>(start + 4 * (plan.across - 1) + T::IN - left, 0, from.w) - edge;
      const Vec *pixels = band;
      for (Index i = 0, run = w == from.w ? height : 1; i < height; i += run) {
        const float *line = from.plane(image, channel) + (first + i) * from.w + edge;
        Vec *into = band + i * w;
        if (!pending) to_lanes(line, from.area(), from.c - channel, run * w, into);
        else each_in_lanes(line, from.area(), from.c - channel, run * w, [=](Index p, Vec v) { into[p] = f(v); });
      }
      for (Index row = rows.begin; row < rows.end; row++)
        for (Index column = 0; column < plan.across; column++) {
          Index y = 4 * row - top - first, x = start + 4 * column - left - edge;
          Half<PAIRS> half((plan.pairing == TILES ? tile : channel / LANES) % 2);
          Vec *next = to + (tile++ >> (plan.pairing == TILES)) * tile_step;
          auto write = [&](int, int, Vec value) { half.put(*next, value), next += step; };
          auto inside = [=](int i, int j) { return within(y + i, height) && within(x + j, w); };
          auto pixel = [=](int i, int j) { return pixels[(y + i) * w + x + j]; };
          if (inside(0, 0) && inside(T::IN - 1, T::IN - 1)) transform<T>(pixel, write);
          else transform<T>([&](int i, int j) { return inside(i, j) ? pixel(i, j) : Vec{}; }, write);
        }
    });
  }

  void read_input(Range next) {
    strips = next;
    auto one = plan.pairing ? &Chunk::read<Input, true> : &Chunk::read<Input, false>;
    for (Index c = 0; c < plan.in.c; c += LANES)
      (this->*one)(plan.in, c, plan.top, plan.left, in + plan.slot(c) / LANES * plan.tiles, in_step, 1);
  }

  void read_output_grad(Index panel) {
    auto one = plan.pairing ? &Chunk::read<OutputGrad, true> : &Chunk::read<OutputGrad, false>;
    for (Index v = 0; v < vectors_for(plan.width(panel)); v++)
      (this->*one)(plan.out, panel * PANEL + v * LANES, 0, 0, out + v, out_step, 2);
  }

  void write_output(Index channel, Epilogue epilogue) {
    const Tensor &to = plan.out;
    each_rectangle([&](Index image, Range rows, Index start, Index tile) {
      Index first = 4 * rows.begin, height = std::min(4 * rows.end, to.h) - first, step = out_step;
      Index w = std::min(4 * plan.across, to.w - start);
      for (Index y = 0; y < height; y += 4)
        for (Index x = 0; x < w; x += 4) {
          const Vec *from = out + 2 * tile++ + channel / LANES % 2;
          Vec *corner = band + y * w + x;
          transform<Output>([=](int i, int j) { return from[(6 * i + j) * step]; },
                            [=](int i, int j, Vec value) {  // rows below the image fit in the band
                              if (x + j < w) corner[i * w + j] = value;
                            });
        }
      for (Index i = 0, run = w == to.w ? height : 1; i < height; i += run)
        epilogue.write(to, channel, (image * to.c * to.h + first + i) * to.w + start, run * w, band + i * w);
    });
  }
};

// Transforms one block of input channels of one panel into to[point][channel][2]. For the input gradient,
// `reverse` swaps the channel axes and turns each filter by half a turn.
template <bool PAIRS>
void read_weights(const Plan &plan, const Tensor &w, bool reverse, Index panel, Index block, Vec *to) {
  Vec taps[DEPTH * 9];
  Index first = block * DEPTH, depth = plan.depth(block), step = plan.weight_step;
  for (Index v = 0, k = panel * PANEL; v < vectors_for(plan.width(panel)); v++, k += LANES) {
    if (!reverse)
      to_lanes(w.plane(k, first), w.c * 9, w.n - k, depth * 9, taps);
    else
      for (Index c = 0; c < depth; c++) to_lanes(w.plane(first + c, k), 9, w.c - k, 9, taps + 9 * c + 8, -1);
    for (Index c = 0; c < depth; c++) {
      Half<PAIRS> half(c / LANES % 2);
      Vec *next = to + 2 * plan.slot(c) + v;
      transform<Weight>([&](int i, int j) { return taps[9 * c + 3 * i + j]; },
                        [&](int, int, Vec value) { half.put(*next, value), next += step; });
    }
  }
}

// The part of w that the function above reads, or the one below writes, where those run between the products.
Lookahead ask_for_weights(const Plan &plan, const Tensor &w, bool reverse, Index panel, Index block) {
  Range outputs = block_at(panel * PANEL, PANEL, plan.out.c), inputs = block_at(block * DEPTH, DEPTH, plan.in.c);
  Range rows = reverse ? inputs : outputs, columns = reverse ? outputs : inputs;
  Lookahead coming;
  if (plan.small && outputs.size() > 0)
    coming.add(w.plane(rows.begin, columns.begin), columns.size() * 9, rows.size(), w.c * 9);
  return coming;
}

void write_weights(const Plan &plan, const Tensor &w, Index panel, Index block, const Vec *from) {
  Vec taps[DEPTH * 9];
  Index depth = plan.depth(block), step = plan.weight_step;
  for (Index v = 0, k = panel * PANEL; v < vectors_for(plan.width(panel)); v++, k += LANES) {
    for (Index c = 0; c < depth; c++)
      transform<WeightGrad>([&](int i, int j) { return from[(6 * i + j) * step + 2 * c + v]; },
                            [&](int i, int j, Vec value) { taps[9 * c + 3 * i + j] = value; });
    to_planes(w.plane(k, block * DEPTH), w.c * 9, w.n - k, depth * 9, taps);
  }
}

// Calls work(part, chunk, panel) for each panel of each chunk, with the chunk's input transformed.
template <class Work> void each_panel(const Plan &plan, Work work) {
  run_parts(plan.parts, [&](Index part) {
    Chunk chunk(plan);
    Range strips = plan.strips_of(part), panels = plan.panels_of(part);
    for (Index s = strips.begin; s < strips.end; s += plan.chunk) {
      chunk.read_input({s, std::min(s + plan.chunk, strips.end)});
      for (Index panel = panels.begin; panel < panels.end; panel++) work(part, chunk, panel);
    }
  });
}

void convolve(Plan plan, const Tensor &w, bool reverse, Epilogue epilogue) {
  // No sums are kept for each part here, so a thread can take over those of one that is held up.
  if (!plan.small) plan.parts *= std::clamp<Index>(plan.strips / plan.chunk / plan.parts / 2, 1, 4);
  Index jobs = plan.panels * plan.blocks;
  auto read = plan.pairing ? read_weights<true> : read_weights<false>;
  Scratch weights((plan.small ? plan.parts : jobs) * plan.weight_block);
  if (!plan.small)
    run_shares(jobs, [&](Range mine) {
      for (Index job = mine.begin; job < mine.end; job++)
        read(plan, w, reverse, job / plan.blocks, job % plan.blocks, weights + job * plan.weight_block);
    });
  each_panel(plan, [&](Index part, Chunk &chunk, Index panel) {
    for (Index block = 0; block < plan.blocks; block++) {
      Vec *u = weights + (plan.small ? part : panel * plan.blocks + block) * plan.weight_block;
      if (plan.small) read(plan, w, reverse, panel, block, u);
      const Index *channels = &chunk.channel_at[plan.slot(block * DEPTH)];
      Lookahead coming =
          ask_for_weights(plan, w, reverse, panel + (block + 1) / plan.blocks, (block + 1) % plan.blocks);
      for (Index p = 0, lines = ceil_div(coming.lines(), 36); p < 36; p++, coming.fetch(lines))
        multiply({chunk.point(p), chunk.tile_at.data(), channels, plan.pairing != NOTHING},
                 u + p * plan.weight_step, chunk.out + p * chunk.out_step, chunk.tiles(),
                 plan.slots(plan.depth(block)), plan.width(panel), block > 0);
    }
    for (Index v = 0; v < vectors_for(plan.width(panel)); v++)
      chunk.write_output(panel * PANEL + v * LANES, epilogue);
  });
}

}  // namespace

void write_y(const Conv &conv, Epilogue epilogue) {
  convolve({conv.x, conv.y, conv.top, conv.left, NOTHING, conv.pending}, conv.w, false, epilogue);
}

void write_x(const Conv &conv, Epilogue epilogue) {
  Pairing pairing = conv.bfloat16 && conv.y.c >= PANEL ? CHANNELS : NOTHING;
  convolve({conv.y, conv.x, 2 - conv.top, 2 - conv.left, pairing}, conv.w, true, epilogue);
}

void write_w(const Conv &conv) {
  Plan plan{conv.x, conv.y, conv.top, conv.left, conv.bfloat16 && conv.w.n >= PANEL ? TILES : NOTHING, conv.pending};
  Index jobs = plan.panels * plan.blocks, size = (plan.small ? 1 : jobs) * plan.weight_block;
  Scratch sums(plan.parts * size);
  each_panel(plan, [&](Index part, Chunk &chunk, Index panel) {
    chunk.read_output_grad(panel);
    for (Index block = 0; block < plan.blocks; block++) {
      Vec *u = sums + part * size + (plan.small ? 0 : panel * plan.blocks + block) * plan.weight_block;
      Lookahead coming = ask_for_weights(plan, conv.w, false, panel, block);
      for (Index p = 0, lines = ceil_div(coming.lines(), 36); p < 36; p++, coming.fetch(lines))
        multiply({chunk.point(p), &chunk.channel_at[block * DEPTH], chunk.tile_at.data(), plan.pairing != NOTHING},
                 chunk.out + p * chunk.out_step, u + p * plan.weight_step, plan.depth(block),
                 chunk.tiles(), plan.width(panel), chunk.strips.begin > plan.strips_of(part).begin);
      if (plan.small) write_weights(plan, conv.w, panel, block, u);
    }
  });
  if (plan.small) return;
  run_shares(jobs, [&](Range mine) {
    for (Index job = mine.begin; job < mine.end; job++) {
      Vec *total = sums + job * plan.weight_block;
      for (Index part = 1; part < plan.parts; part++)
        for (Index i = 0; i < plan.weight_block; i++) total[i] += total[part * size + i];
      write_weights(plan, conv.w, job / plan.blocks, job % plan.blocks, total);
    }
  });
}

}  // namespace winograd

const Method WINOGRAD{winograd::write_y, winograd::write_x, winograd::write_w};
