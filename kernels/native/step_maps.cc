// The steps without weights to pack: elementwise operations and copies, LayerNorm, and each channel's moments.
#include "steps.h"

void finish(const Step &s, Range channels, const Vec *sums, Index sums_step, float *const *out,
            const float *const *skip, Index count) {
  const float *constants = s.constant(0);
  const Index all = s.out.c();
  const bool skips = s.skip.data;
  with_operation(s.operation, [=](auto f) INLINED {
    each_vector(channels.size(), [=](Index v, Index lanes) INLINED {
      const Index c = channels.begin + v;
      const Vec scale = load(constants + c, lanes), shift = load(constants + all + c, lanes);
      const Vec operand = load(constants + 2 * all + c, lanes), *sum = sums + v / LANES;
      if (skips)
        for (Index i = 0; i < count; i++)
          store(out[i] + c, f(sum[i * sums_step] * scale + shift + load(skip[i] + c, lanes), operand), lanes);
      else
        for (Index i = 0; i < count; i++) store(out[i] + c, f(sum[i * sums_step] * scale + shift, operand), lanes);
    });
  });
}

// out = operation(sources). It is vectorised where each view is dense or constant along the last axis, and in a copy
// that transposes the last two.
void run_map(const Step &s) {
  constexpr Index LAST = VIEW_AXES - 1, PIECE = 4096;
  const View &out = s.out, &a = s.sources[0], &b = s.sources[s.source_count - 1];
  const Index length = std::min(out.size[LAST], PIECE),
              lines = std::max(PIECE / length, a.stride[LAST] > 1 ? LANES : 1);
  const Index across = ceil_div(out.size[LAST], length), down = ceil_div(out.size[LAST - 1], lines);
  Index jobs = across * down;
  for (Index axis = 0; axis < LAST - 1; axis++) jobs *= out.size[axis];
  run_each(jobs, [&](Index job) {
    const Range span = block_at(job % across * length, length, out.size[LAST]);
    const Range rows = block_at(job / across % down * lines, lines, out.size[LAST - 1]);
    auto start = [&](const View &view) {
      float *data = view.data + span.begin * view.stride[LAST] + rows.begin * view.stride[LAST - 1];
      for (Index axis = LAST - 2, rest = job / across / down; axis >= 0; rest /= out.size[axis--])
        data += rest % out.size[axis] * view.stride[axis];
      return data;
    };
    float *to = start(out);
    const float *x = start(a), *y = start(b);
    const Index operation = s.operation, x_step = a.stride[LAST], y_step = b.stride[LAST], size = span.size();
    const Index to_step = out.stride[LAST];
    const Index to_line = out.stride[LAST - 1], x_line = a.stride[LAST - 1], y_line = b.stride[LAST - 1];
    if (operation == Operation::COPY && to_step == 1 && x_step > 1 && x_line == 1)
      return each_vector(size, [&](Index j, Index count) {
        each_in_lanes(x + j * x_step, x_step, count, rows.size(),
                      [=](Index i, Vec v) INLINED { store(to + i * to_line + j, v, count); });
      });
    with_operation(operation, [&](auto f) INLINED {
      for (Index i = 0; i < rows.size(); i++, to += to_line, x += x_line, y += y_line) {
        if (std::max({to_step, x_step, y_step}) > 1)
          for (Index j = 0; j < size; j++) to[j * to_step] = f(splat(x[j * x_step]), splat(y[j * y_step]))[0];
        else each_vector(size, [=](Index j, Index count) INLINED {
          store(to + j, f(x_step ? load(x + j, count) : splat(*x), y_step ? load(y + j, count) : splat(*y)), count);
        });
      }
    });
  });
}

// Over each pixel's channels. The one weight is epsilon.
void run_layer_norm(const Step &s) {
  const Index channels = s.out.c();
  each_line(s, [&](Pixel p, Index count, Vec *sums, Index step) {
    for (Index i = 0; i < count; i++, sums += step) {
      const float *x = s.sources[0].at(p.n, p.y, p.x + i);
      Vec total{}, squares{};
      each_vector(channels, [&](Index c, Index lanes) INLINED { total += load(x + c, lanes); });
      const float mean = quick_sum(total) / channels;
      each_vector(channels, [&](Index c, Index lanes) INLINED {
        const Vec centred = sums[c / LANES] = load(x + c, lanes, mean) - mean;
        squares += centred * centred;
      });
      const float scale = 1 / std::sqrt(quick_sum(squares) / channels + s.packed()[0]);
      for (Index v = 0; v < step; v++) sums[v] *= scale;
    }
  });
}

// out (n, 1, 1, c) = each channel's mean + weights[0] * the root of (its variance + weights[1]).
void run_moments(const Step &s) {
  const View &x = s.sources[0];
  const Index vectors = ceil_div(x.c(), LANES), w = x.w(), h = x.h(), across = x.stride[2];
  const float share = s.packed()[0], least = s.packed()[1];
  Scratch rows(x.n() * h * vectors * 2);  // Each row's mean and variance: short sums keep their precision.
  run_each(x.n() * h, [&](Index line) {
    each_vector(x.c(), [&](Index c, Index count) INLINED {
      const float *from = x.at(line / h, line % h, 0) + c;
      Vec *own = rows + 2 * (line * vectors + c / LANES), total{}, squares{};
      for (Index j = 0; j < w; j++)
        total += load(from + j * across, count), __builtin_prefetch(from + (j + 64) * across);
      const Vec mean = total / float(w);
      for (Index j = 0; share && j < w; j++) {
        Vec centred = load(from + j * across, count) - mean;
        squares += centred * centred;
      }
      own[0] = mean, own[1] = squares / float(w);
    });
  });
  for (Index n = 0; n < x.n(); n++)
    each_vector(x.c(), [&](Index c, Index count) {
      const Vec *own = rows + 2 * (n * h * vectors + c / LANES);
      Vec mean{}, variance{};
      for (Index i = 0; i < h; i++) mean += own[2 * i * vectors] / float(h);
      for (Index i = 0; i < h; i++, own += 2 * vectors)
        variance += (own[1] + (own[0] - mean) * (own[0] - mean)) / float(h);
      for (Index lane = 0; share && lane < count; lane++) mean[lane] += share * std::sqrt(variance[lane] + least);
      store(s.out.at(n, 0, 0) + c, mean, count);
    });
}
