// The choice of a method for each convolution. A transposed one is an ordinary one's input gradient.
#include "conv.h"

#include "lookahead.h"
#include "pairs.h"

static const Method &method_for(const Conv &conv) {
  if (conv.w.c != conv.x.c) return DEPTHWISE;
  if (conv.stride_h * conv.stride_w * conv.dilation_h * conv.dilation_w > 1) return DIRECT;
  if (conv.w.area() == 1 && conv.x.area() == conv.y.area()) return conv.x.area() == 1 ? DENSE : POINTWISE;
  // With few input channels, as in a first layer, Winograd's transforms cost more than they save.
  return conv.w.h == 3 && conv.w.w == 3 && conv.w.c >= 8 ? WINOGRAD : DIRECT;
}

Conv describe(Tensor x, Tensor w, Tensor y, const ConvSettings &window, bool bfloat16) {
  bool depthwise = w.c == 1 && x.c == y.c;
  if ((x.c != w.c && !depthwise) || y.c != w.n || x.n != y.n) throw std::invalid_argument("shapes disagree");
  Conv conv{x, w, y, Index(window.stride_h), Index(window.stride_w), Index(window.dilation_h),
            Index(window.dilation_w), 0, 0, bfloat16};
  conv.top = leading_padding(window.top, x.h, y.h, (w.h - 1) * conv.dilation_h + 1, conv.stride_h);
  conv.left = leading_padding(window.left, x.w, y.w, (w.w - 1) * conv.dilation_w + 1, conv.stride_w);
  return conv;
}

// Calls pass(method, conv). For bfloat16, the two tensors that it reads are paired along the axes that it sums over,
// unless their values are used too seldom to repay that. Winograd's method pairs what it has transformed.
template <class Pass> static void run(Conv conv, Tensor Conv::*a, int a_axis, Tensor Conv::*b, int b_axis, Pass pass) {
  const Method &method = method_for(conv);
  if (&method == &WINOGRAD) return pass(method, conv);
  Index products = conv.w.size() * conv.y.n * conv.y.area(), length = a_axis ? (conv.*a).c : (conv.*a).n;
  conv.bfloat16 &= &method != &DEPTHWISE && length > 1 && products >= 32 * ((conv.*a).size() + (conv.*b).size());
  if (!conv.bfloat16) return pass(method, conv);
  Paired first(conv.*a, a_axis), second(conv.*b, b_axis);
  conv.*a = first.tensor, conv.*b = second.tensor;
  pass(method, conv);
}

// Whether the convolution is a strided 1x1 one, and so one without a stride of the pixels that it reads.
static bool only_skips_pixels(const Conv &c) {
  bool padded = c.top || c.left || (c.y.h - 1) * c.stride_h >= c.x.h || (c.y.w - 1) * c.stride_w >= c.x.w;
  // One pixel would go to the dense method, which takes nothing pending.
  return c.w.area() == 1 && c.stride_h * c.stride_w > 1 && !padded && c.y.area() > 1;
}

// That other convolution. Its x has memory of its own.
struct Unstrided : Conv {
  const Conv &strided;
  Scratch memory{ceil_div(x.n * x.c * y.area(), LANES)};

  explicit Unstrided(const Conv &strided) : Conv(strided), strided(strided) {
    x = {memory.floats(), x.n, x.c, y.h, y.w}, stride_h = stride_w = 1;
  }

  // Calls visit(a value in a plane of this x, its offset in the strided one's x).
  template <class Visit> INLINE void each_pixel(Index plane, Visit visit) const {
    float *own = x.plane(0, plane);
    for (Index i = 0, across = strided.stride_w, width = x.w; i < x.h; i++)
      for (Index j = 0, row = (plane * strided.x.h + i * strided.stride_h) * strided.x.w; j < width; j++)
        visit(*own++, row + j * across);
  }
  const Conv &read() const {
    run_each(x.n * x.c, [&](Index p) { each_pixel(p, [&](float &own, Index at) { own = strided.x[at]; }); });
    return *this;
  }
};

// The direct method copies its inputs. Where the weights are few, a thread takes a few images at a time through the
// whole of it, so that the copies stay in its cache. This is how many groups that makes, or 0.
static Index group_count(const Conv &conv) {
  Index floats = conv.x.size() + conv.y.size(), groups = std::min(conv.x.n, floats / (CACHED_FLOATS / 2));
  bool pays = groups >= 4 * thread_count() && conv.w.size() * groups * 4 <= floats;
  return pays && &method_for(conv) == &DIRECT ? groups : 0;
}

// Calls visit(a group's number, the convolution of its images, those images).
template <class Visit> static void each_group(const Conv &conv, Index groups, Visit visit) {
  run_each(groups, [&](Index group) {
    const Range images = share(conv.x.n, group, groups);
    Conv part = conv;
    part.x = conv.x.images(images), part.y = conv.y.images(images);
    visit(group, part, images);
  });
}

static void in_groups(const Conv &conv, Epilogue epilogue, void (*pass)(const Conv &, Epilogue)) {
  Index groups = group_count(conv);
  if (!groups) return pass(conv, epilogue);
  each_group(conv, groups, [&](Index, const Conv &part, Range images) {
    pass(part, {epilogue.channels, epilogue.skip.images(images)});
  });
}

static void write_y(const Conv &conv, Epilogue epilogue) {
  if (only_skips_pixels(conv)) return write_y(Unstrided(conv).read(), epilogue);
  run(conv, &Conv::x, 1, &Conv::w, 1, [&](const Method &method, const Conv &c) { method.write_y(c, epilogue); });
}

static void write_x(const Conv &conv, Epilogue epilogue) {
  if (!only_skips_pixels(conv))
    return run(conv, &Conv::y, 1, &Conv::w, 0, [&](const Method &m, const Conv &c) { m.write_x(c, epilogue); });
  const Unstrided thin(conv);
  const Tensor x = conv.x;
  write_x(thin, {biased(nullptr, x.c).data()});
  run_each(x.n * x.c, [&](Index p) {
    std::fill_n(x.plane(0, p), x.area(), 0.f);
    thin.each_pixel(p, [=](float own, Index at) { x[at] = own; });
    epilogue.write_row(x, p % x.c, p / x.c * x.c * x.area(), x.area(), x.plane(0, p));
  });
}

static void write_w(const Conv &conv) {
  if (only_skips_pixels(conv)) return write_w(Unstrided(conv).read());
  run(conv, &Conv::x, 0, &Conv::y, 0, [](const Method &method, const Conv &c) { method.write_w(c); });
}

bool takes_pending(const Conv &conv) {
  const Method *method = &method_for(conv);
  return method == &WINOGRAD || (!conv.bfloat16 && (method == &DIRECT || method == &POINTWISE));
}

void convolve(const Conv &conv, Epilogue epilogue) {
  in_groups(conv, epilogue, write_y);
}

void deconvolve(const Conv &conv, Epilogue epilogue) {
  in_groups(conv, epilogue, write_x);
}

void weight_gradient(const Conv &conv) {
  const Index groups = group_count(conv), size = conv.w.size(), vectors = ceil_div(size, LANES);
  if (!groups) return write_w(conv);
  Scratch sums(groups * vectors);
  each_group(conv, groups, [&](Index group, Conv part, Range) {
    sums[(group + 1) * vectors - 1] = Vec{};
    part.w.data = sums.floats() + group * vectors * LANES;
    write_w(part);
  });
  each_vector(size, [&](Index i, Index count) {
    Vec total{};
    for (Index group = 0; group < groups; group++) total += sums[group * vectors + i / LANES];
    store(conv.w.data + i, total, count);
  });
}

extern "C" int has_bfloat16() { return HAS_BFLOAT16; }

// (the gradient of a convolution's output, weight, its input, window) -> that input's gradient
KERNEL(ConvolveGrad, 5) {
  ConvSettings window = record_of<ConvSettings>(args[3]);
  deconvolve(describe(args[4], args[1], args[0], window), {biased(nullptr, args[4].c).data()});
}
