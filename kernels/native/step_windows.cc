// The steps in which each channel has a window on itself: depthwise convolution, max pooling and resizing.
#include "steps.h"

namespace windows {
namespace {

constexpr int TOGETHER = 4;  // neighbouring pixels, which share the loads of their weights

// The taps that fall within an axis, for a window that starts at `start`.
INLINE Range taps_within(Index start, Index taps, Index dilation, Index length) {
  Range range{0, taps};
  while (range.size() && start + range.begin * dilation < 0) range.begin++;
  while (range.size() && start + (range.end - 1) * dilation >= length) range.end--;
  return range;
}

// Calls add(total, value, the tap's weights) on the windows of COUNT pixels from p on, which have the same taps.
template <int COUNT, class Add>
INLINE void slide(const Step &s, Pixel p, Range rows, Range columns, float start, Add add, Vec *sums, Index step) {
  const View &from = s.sources[0];
  const Index width = s.width, next = s.stride_w * from.stride[2];
  const Index down = s.dilation_h * from.stride[1], across = s.dilation_w * from.stride[2];
  const float *corner = from.at(p.n, p.y * s.stride_h - s.top, p.x * s.stride_w - s.left), *weights = s.packed();
  each_vector(from.c(), [=](Index c, Index count) INLINED {
    Vec totals[COUNT];
    UNROLL for (int k = 0; k < COUNT; k++) totals[k] = splat(start);
    for (Index i = rows.begin; i < rows.end; i++)
      for (Index j = columns.begin; j < columns.end; j++) {
        const float *tap = corner + i * down + j * across + c, *own = weights + (i * width + j) * step * LANES + c;
        UNROLL for (int k = 0; k < COUNT; k++) totals[k] = add(totals[k], load(tap + k * next, count), own);
      }
    UNROLL for (int k = 0; k < COUNT; k++) sums[k * step + c / LANES] = totals[k];
  });
}

// The usual depthwise convolution, 3x3 with one pixel of padding. A row's filters stay in registers, and each column
// is loaded once.
template <int STRIDE> void filter_row(const Step &s, Index n, Index y) {
  const View &from = s.sources[0];
  const Index width = from.w(), length = s.out.w(), out_step = s.out.stride[2],
              padded = ceil_div(from.c(), LANES) * LANES;
  each_vector(from.c(), [&](Index c, Index lanes) INLINED {
    static constexpr Vec ZEROS{};
    const float *line[3];
    Index step[3];
    Vec w[3][3];
    UNROLL for (int i = 0; i < 3; i++) {
      const bool inside = within(y * STRIDE + i - 1, from.h());
      line[i] = inside ? from.at(n, y * STRIDE + i - 1, 0) + c : reinterpret_cast<const float *>(&ZEROS);
      step[i] = inside * from.stride[2];
      UNROLL for (int j = 0; j < 3; j++) w[j][i] = load(s.packed() + (3 * i + j) * padded + c);
    }
    Vec column[3];
    auto advance = [&](Index x) INLINED {
      UNROLL for (int i = 0; i < 3; i++) column[i] = x < width ? load(line[i], lanes) : Vec{}, line[i] += step[i];
    };
    auto plus = [&](Vec sum, int j)
                    INLINED { return sum + column[0] * w[j][0] + column[1] * w[j][1] + column[2] * w[j][2]; };
    const QuickFinish f(s, c, lanes);
    float *to = s.out.at(n, y, 0) + c;
    Vec left{};
    if (STRIDE == 1) advance(0);
    for (Index x = 0; x < length; x++, to += out_step) {
      if (STRIDE == 2) advance(2 * x);
      Vec sum = plus(left, 1);
      if (STRIDE == 1) left = plus(Vec{}, 0);
      advance(STRIDE * x + 1);
      if (STRIDE == 2) left = plus(Vec{}, 0);
      store(to, f.activated(f.linear(plus(sum, 2))), lanes);
    }
  });
}

template <class Add> INLINE void each_window(const Step &s, float start, Add add) {
  const View &from = s.sources[0];
  each_line(s, [&](Pixel p, Index count, Vec *sums, Index step) {
    const Range rows = taps_within(p.y * s.stride_h - s.top, s.height, s.dilation_h, from.h());
    auto columns = [&](Index x) { return taps_within(x * s.stride_w - s.left, s.width, s.dilation_w, from.w()); };
    for (Index end = p.x + count, done; p.x < end; p.x += done, sums += done * step) {
      const Range own = columns(p.x);
      const bool whole =
          p.x + TOGETHER <= end && own.size() == s.width && columns(p.x + TOGETHER - 1).size() == s.width;
      done = whole ? TOGETHER : 1;
      if (whole) slide<TOGETHER>(s, p, rows, own, start, add, sums, step);
      else slide<1>(s, p, rows, own, start, add, sums, step);
    }
  });
}

}  // namespace
}  // namespace windows

// The weights are [tap][channel], in whole vectors.
void run_depthwise(const Step &s) {
  const bool usual = s.height == 3 && s.width == 3 && s.dilation_h * s.dilation_w == 1 && s.top == 1 && s.left == 1 &&
                     s.stride_h == s.stride_w && s.stride_w <= 2 && (s.out.w() - 1) * s.stride_w < s.sources[0].w();
  if (usual && QuickFinish::covers(s) && !s.skip.data)
    return run_each(s.out.n() * s.out.h(), [&](Index line) {
      (s.stride_w == 1 ? windows::filter_row<1> : windows::filter_row<2>)(s, line / s.out.h(), line % s.out.h());
    });
  windows::each_window(s, 0, [](Vec total, Vec v, const float *weights) INLINED { return total + v * load(weights); });
}

// A NaN beats all.
void run_max_pool(const Step &s) {
  windows::each_window(s, -INFINITY,
                       [](Vec best, Vec v, const float *) INLINED { return v > best || v != v ? v : best; });
}

// Bilinear. The weights are the place in the source of each row of the output, and then of each column.
void run_resize(const Step &s) {
  const View &from = s.sources[0];
  each_line(s, [&](Pixel p, Index count, Vec *sums, Index step) {
    const float row = s.packed()[p.y], *columns = s.packed() + s.out.h() + p.x;
    const Index top = row, bottom = std::min(top + 1, from.h() - 1);
    for (Index i = 0; i < count; i++, sums += step) {
      const Index left = columns[i], right = std::min(left + 1, from.w() - 1);
      const float down = row - top, across = columns[i] - left;
      const float *a = from.at(p.n, top, left), *b = from.at(p.n, top, right);
      const float *c = from.at(p.n, bottom, left), *d = from.at(p.n, bottom, right);
      each_vector(from.c(), [=](Index k, Index lanes) INLINED {
        Vec upper = load(a + k, lanes), lower = load(c + k, lanes);
        upper += (load(b + k, lanes) - upper) * across, lower += (load(d + k, lanes) - lower) * across;
        sums[k / LANES] = upper + (lower - upper) * down;
      });
    }
  });
}
