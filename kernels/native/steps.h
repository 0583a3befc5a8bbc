// The steps of a planned network (kernels/planned/). They read and write views, and pictures are channels-last.
#pragma once
#include "gelu.h"
#include "host.h"
#include "lookahead.h"

// Axis 0 is the batch. A picture is (n, height, width, channels), and its channels are neighbours in memory.
struct View {
  float *data;  // null for a view that the step lacks
  Index size[VIEW_AXES], stride[VIEW_AXES];

  Index n() const { return size[0]; }
  Index h() const { return size[1]; }
  Index w() const { return size[2]; }
  Index c() const { return size[3]; }
  Index pixels() const { return n() * h() * w(); }
  INLINE float *at(Index n, Index y, Index x) const { return data + n * stride[0] + y * stride[1] + x * stride[2]; }
};

struct Pixel {
  Index n, y, x;
};

INLINE Pixel pixel_of(const View &view, Index number) {
  return {number / view.w() / view.h(), number / view.w() % view.h(), number % view.w()};
}

// Calls visit(first pixel, its place among `pixels`, count) for each row of a view that those touch.
template <class Visit> INLINE void each_run(const View &view, Range pixels, Visit visit) {
  Pixel p = pixel_of(view, pixels.begin);
  for (Index i = 0, count; i < pixels.size(); i += count, p.x = 0) {
    count = std::min(pixels.size() - i, view.w() - p.x);
    visit(p, i, count);
    if (++p.y == view.h()) p.y = 0, p.n++;
  }
}

// Calls visit(f), where f(a, b) is this `Operation` on a and, if it takes two, b.
template <class Visit> INLINE void with_operation(Index operation, Visit visit) {
  switch (operation) {
    case Operation::COPY: return visit([](Vec a, Vec) INLINED { return a; });
    case Operation::SLOPE: return visit([](Vec a, Vec b) INLINED { return activate(a, b); });
    case Operation::GELU: return visit([](Vec a, Vec) INLINED { return a * normal_distribution(a).first; });
    case Operation::SIGMOID: return visit([](Vec a, Vec) INLINED { return sigmoid(a); });
    case Operation::RELU6: return visit([](Vec a, Vec) INLINED { return clamped(a, 6); });
    case Operation::HARD_SIGMOID: return visit([](Vec a, Vec) INLINED { return clamped(a + 3, 6) * (1.f / 6); });
    case Operation::HARD_SWISH: return visit([](Vec a, Vec) INLINED { return clamped(a + 3, 6) * (1.f / 6) * a; });
    case Operation::ADD: return visit([](Vec a, Vec b) INLINED { return a + b; });
    case Operation::SUBTRACT: return visit([](Vec a, Vec b) INLINED { return a - b; });
    case Operation::MULTIPLY: return visit([](Vec a, Vec b) INLINED { return a * b; });
    case Operation::DIVIDE: return visit([](Vec a, Vec b) INLINED { return a / b; });
  }
}

struct Step : StepRecord {
  const View &out, &skip, &gate;
  const View *sources;  // `source_count` of them

  const float *packed() const { return reinterpret_cast<const float *>(weights); }
  // Row 0, 1 or 2 of the constants: each channel's scale, its shift, and the second operand of its operation.
  const float *constant(Index row) const { return reinterpret_cast<const float *>(constants) + row * out.c(); }
  Index channels_in() const {
    Index total = 0;
    for (Index i = 0; i < source_count; i++) total += sources[i].c();
    return total;
  }
};

// Where a step's results go for some pixels: each one's first channel in the output, and in the skip if there is one.
template <int MOST> struct Places {
  float *out[MOST];
  const float *skip[MOST];

  // For `count` pixels of a row from p on.
  INLINE void set(Index start, Index count, const Step &s, Pixel p) {
    float *first = s.out.at(p.n, p.y, p.x);
    for (Index i = 0, step = s.out.stride[2]; i < count; i++) out[start + i] = first + i * step;
    if (!s.skip.data) return;
    first = s.skip.at(p.n, p.y, p.x);
    for (Index i = 0, step = s.skip.stride[2]; i < count; i++) skip[start + i] = first + i * step;
  }
};

// out = operation(sum * scale + shift + skip), for some `channels` of `count` pixels. sums[i * step + v] is the v-th
// vector of those channels of pixel i.
void finish(const Step &step, Range channels, const Vec *sums, Index sums_step, float *const *out,
            const float *const *skip, Index count);

// The same for one vector of channels, where the operation is none or piecewise linear: cheap enough to be inlined.
struct QuickFinish {
  Vec scale, shift, slope, floor, ceiling;

  static bool covers(const Step &s) {
    return s.operation == Operation::COPY || s.operation == Operation::SLOPE || s.operation == Operation::RELU6;
  }
  INLINE QuickFinish(const Step &s, Index c, Index lanes)
      : scale(load(s.constant(0) + c, lanes)), shift(load(s.constant(1) + c, lanes)),
        slope(s.operation == Operation::SLOPE ? load(s.constant(2) + c, lanes) : splat(s.operation == Operation::COPY)),
        floor(slope == 0 ? Vec{} : splat(-INFINITY)), ceiling(splat(s.operation == Operation::RELU6 ? 6 : INFINITY)) {}

  INLINE Vec linear(Vec sum) const { return sum * scale + shift; }
  INLINE Vec activated(Vec z) const { return z = low(ceiling, high(floor, z)), z > 0 ? z : z * slope; }
};

// Adds `count` pixels of a row, from p on.
inline void ask_for_row(Lookahead &coming, const View &view, Pixel p, Index count) {
  if (view.stride[2] == view.c()) coming.add(view.at(p.n, p.y, p.x), count * view.c());
  else coming.add(view.at(p.n, p.y, p.x), view.c(), count, view.stride[2]);
}

inline void ask_for_pixels(Lookahead &coming, const View &view, Range pixels) {
  each_run(view, pixels, [&](Pixel p, Index, Index count) { ask_for_row(coming, view, p, count); });
}

// Calls work(rows, panels) on all `rows`, in blocks of at most `most`, and on all `panels`. Threads share out the
// blocks, and where those are few, the panels.
template <class Work> void each_block(Index rows, Index most, Index granule, Index panels, Work work) {
  Index threads = thread_count(), granules = ceil_div(rows, granule), blocks = ceil_div(rows, most);
  Index splits = rows < most / 4 * threads && panels >= 2 * threads ? threads : 1;
  if (splits == 1) blocks = std::min(ceil_div(blocks, threads) * threads, granules);
  Index jobs = blocks * splits, parts = std::min(jobs, threads == 1 ? 1 : 16 * threads);
  run_parts(parts, [&](Index part) {
    Range mine = share(jobs, part, parts);
    for (Index job = mine.begin; job < mine.end; job++) {
      Range span = share(granules, job / splits, blocks);
      work(Range{span.begin * granule, std::min(span.end * granule, rows)}, share(panels, job % splits, splits));
    }
  });
}

// Calls fill(first pixel, count, sums, step) on pieces of the output's rows, and finishes them.
// sums[i * step + v] is the v-th vector of channels of pixel i.
template <class Fill> void each_line(const Step &s, Fill fill) {
  constexpr Index MOST = 64, FLOATS = 4096;  // of a piece, which stays in L1
  const View &out = s.out;
  const Index step = ceil_div(out.c(), LANES), length = std::clamp<Index>(FLOATS / LANES / step / 4 * 4, 4, MOST);
  const Index pieces = ceil_div(out.w(), length);
  run_shares(out.n() * out.h() * pieces, [&](Range jobs) {
    Scratch sums(length * step);
    Places<MOST> places;
    for (Index job = jobs.begin; job < jobs.end; job++) {
      const Pixel p{job / pieces / out.h(), job / pieces % out.h(), job % pieces * length};
      const Index count = std::min(length, out.w() - p.x);
      places.set(0, count, s, p);
      fill(p, count, sums, step);
      finish(s, {0, out.c()}, sums, step, places.out, places.skip, count);
    }
  });
}

void run_product(const Step &step);
void run_winograd(const Step &step);
void run_depthwise(const Step &step);
void run_max_pool(const Step &step);
void run_resize(const Step &step);
void run_map(const Step &step);
void run_layer_norm(const Step &step);
void run_moments(const Step &step);
void run_attention(const Step &step);
