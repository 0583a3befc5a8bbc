// A 3x3 convolution at stride 1, on 4x4 output tiles: see winograd.h.
// The weights come transformed, as [panel][point][input channel][2 vectors], in bfloat16 with two channels a float.
#include "frame.h"
#include "matmul.h"
#include "steps.h"
#include "winograd.h"

namespace winograd {
namespace {

// A block's input is [tile][vector of channels][point], and its sums are [point][tile][2 vectors]. As constants, these
// steps take no registers. They are odd, so that the rows of a product spread over the cache.
constexpr Index POINTS = 36, VECTOR_STEP = POINTS + 1, BLOCK_TILES = 96;
constexpr Index SUM_STEP = odd_lines((BLOCK_TILES + ROWS) * PANEL) / LANES;

// Transforms the tile at `corner`. All sources but the last are whole vectors.
template <bool PAIRS> void read_tile(const Step &s, Pixel corner, Vec *points) {
  const Index y = 4 * corner.y - s.top, x = 4 * corner.x - s.left;
  for (Index k = 0, v = 0; k < s.source_count; k++) {
    const View &from = s.sources[k];
    const Index down = from.stride[1], across = from.stride[2], h = from.h(), w = from.w();
    const bool inside = y >= 0 && x >= 0 && y + 6 <= h && x + 6 <= w;
    for (Index c = 0; c < from.c(); c += LANES, v++) {
      const float *start = from.at(corner.n, y, x) + c;
      const Index count = std::min(LANES, from.c() - c);
      auto write = [to = points + (v >> PAIRS) * VECTOR_STEP, half = v % 2 * LANES / 2](int i, int j, Vec value)
                       INLINED {
                         if (PAIRS) store_pairs(reinterpret_cast<float *>(to + 6 * i + j) + half, value);
                         else to[6 * i + j] = value;
                       };
      if (inside && count == LANES) {
        transform<Input>([=](int i, int j) INLINED { return load(start + i * down + j * across); }, write);
        continue;
      }
      Vec tile[6][6];
      for (Index i = 0; i < 6; i++)
        for (Index j = 0; j < 6; j++)
          tile[i][j] = within(y + i, h) && within(x + j, w) ? load(start + i * down + j * across, count) : Vec{};
      transform<Input>([&](int i, int j) INLINED { return tile[i][j]; }, write);
    }
  }
}

// One panel of a tile.
INLINE void write_tile(const Step &s, Range channels, Pixel corner, const Vec *from) {
  const Index y = 4 * corner.y, x = 4 * corner.x;
  const Index rows = std::min<Index>(4, s.out.h() - y), columns = std::min<Index>(4, s.out.w() - x);
  auto sum = [&](int i, int j) INLINED { return from[(6 * i + j) * SUM_STEP]; };
  for (Index c = channels.begin; c < channels.end; c += LANES, from++) {
    if (rows * columns == 16 && c + LANES <= channels.end && QuickFinish::covers(s) && !s.skip.data) {
      transform<Output>(sum, [f = QuickFinish(s, c, LANES), to = s.out.at(corner.n, y, x) + c, down = s.out.stride[1],
                              across = s.out.stride[2]](int i, int j, Vec value) INLINED {
        store(to + i * down + j * across, f.activated(f.linear(value)));
      });
      continue;
    }
    Vec tile[16];
    Places<16> places;
    transform<Output>(sum, [&](int i, int j, Vec value) INLINED { tile[columns * i + j] = value; });
    for (Index i = 0; i < rows; i++) places.set(columns * i, columns, s, {corner.n, y + i, x});
    finish(s, block_at(c, LANES, channels.end), tile, 1, places.out, places.skip, rows * columns);
  }
}

// The pixels of `view` under some tiles, which have `side` rows.
void ask_for(Lookahead &ahead, const View &view, const View &tiling, Range tiles, Index top, Index left, Index side) {
  each_run(tiling, tiles, [&](Pixel corner, Index, Index count) {
    for (Index y = 4 * corner.y - top; y < 4 * corner.y - top + side; y++)
      if (within(y, view.h())) ask_for_row(ahead, view, {corner.n, y, 4 * corner.x - left}, 4 * count + side - 4);
  });
}

}  // namespace
}  // namespace winograd

void run_winograd(const Step &s) {
  using namespace winograd;
  const View tiling{nullptr, {s.out.n(), ceil_div(s.out.h(), 4), ceil_div(s.out.w(), 4)}, {}};
  const Index channels = s.channels_in(), depth = ceil_div(channels, 1 + s.bfloat16);
  const Index vectors = ceil_div(depth, LANES), tile_step = vectors * VECTOR_STEP | 1;
  // A block's points, in and out, stay in L2 beside small weights. Large ones are read anew for every block.
  const bool streams = POINTS * depth * s.out.c() > CACHED_FLOATS;
  const Index most = streams ? BLOCK_TILES : 2 * ROWS;
  const std::vector<Index> rows = steps(most + ROWS, tile_step * LANES);
  const std::vector<Index> columns = grid(1, 0, vectors, VECTOR_STEP * LANES, LANES, 1);
  each_block(tiling.pixels(), most, ROWS, ceil_div(s.out.c(), PANEL), [&](Range tiles, Range panels) {
    const Index count = tiles.size();
    Scratch in(count * tile_step), sums(POINTS * SUM_STEP);
    Pixel corners[BLOCK_TILES + ROWS];
    each_run(tiling, tiles, [&](Pixel p, Index start, Index length) {
      for (Index t = start; t < start + length; t++, p.x++)
        (s.bfloat16 ? read_tile<true> : read_tile<false>)(s, corners[t] = p, in + t * tile_step);
    });
    Lookahead ahead;
    if (s.out.pixels() * (channels + s.out.c()) > 4 * CACHED_FLOATS) {
      ask_for(ahead, s.out, tiling, tiles, 0, 0, 4);
      if (s.skip.data) ask_for(ahead, s.skip, tiling, tiles, 0, 0, 4);
      for (Index k = 0; k < s.source_count; k++)
        ask_for(ahead, s.sources[k], tiling, block_at(tiles.end, count, tiling.pixels()), s.top, s.left, 6);
    }
    const Index of_weights = streams ? ceil_div(2 * depth, ceil_div(count, ROWS)) : 0;
    const Index share = ceil_div(ahead.lines(), panels.size() * POINTS * ceil_div(count, ROWS));
    for (Index panel = panels.begin; panel < panels.end; panel++) {
      const Index width = s.out.c() - panel * PANEL;
      const Vec *weights = reinterpret_cast<const Vec *>(s.packed()) + panel * POINTS * depth * 2;
      for (Index p = 0; p < POINTS; p++, weights += 2 * depth)
        for (Index t = 0; t < count; t += ROWS) {
          ahead.fetch(share);
          for (Index line = 0; line < of_weights; line++)
            __builtin_prefetch(weights + 2 * depth + t / ROWS * of_weights + line, 0, 2);
          multiply({in.floats() + p * LANES, &rows[t], columns.data(), bool(s.bfloat16)}, weights,
                   sums + p * SUM_STEP + 2 * t, std::min<Index>(ROWS, count - t), depth, width, false);
        }
      for (Index t = 0; t < count; t++)
        write_tile(s, block_at(panel * PANEL, PANEL, s.out.c()), corners[t], sums + 2 * t);
    }
  });
}

// From the filters as [panel][tap][input channel][2 vectors].
extern "C" void transform_filters(const Vec *from, Index panels, Index channels, Vec *to) {
  using winograd::POINTS;
  const Index length = 2 * channels;
  for (Index panel = 0; panel < panels; panel++, from += 9 * length, to += POINTS * length)
    for (Index c = 0; c < length; c++)
      winograd::transform<winograd::Weight>([=](int i, int j) { return from[(3 * i + j) * length + c]; },
                                            [=](int i, int j, Vec value) { to[(6 * i + j) * length + c] = value; });
}
