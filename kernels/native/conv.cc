// The choice of a method for each convolution. A transposed one is an ordinary one's input gradient.
#include "conv.h"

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

// Calls pass(conv). A strided 1x1 convolution becomes one without a stride, of a copy of the pixels that it reads.
template <class Pass> static void without_stride(Conv conv, Pass pass) {
  const Tensor x = conv.x, y = conv.y;
  const Index down = conv.stride_h, across = conv.stride_w;
  bool padded = conv.top || conv.left || (y.h - 1) * down >= x.h || (y.w - 1) * across >= x.w;
  // One pixel would go to the dense method, which takes nothing pending.
  if (conv.w.area() > 1 || down * across == 1 || padded || y.area() == 1) return pass(conv);
  Scratch memory(ceil_div(x.n * x.c * y.area(), LANES));
  conv.x = {memory.floats(), x.n, x.c, y.h, y.w}, conv.stride_h = conv.stride_w = 1;
  run_each(x.n * x.c, [=](Index p) {
    float *to = conv.x.plane(0, p);
    for (Index i = 0; i < y.h; i++) {
      const float *from = x.plane(0, p) + i * down * x.w;
      for (Index j = 0; j < y.w; j++) *to++ = from[j * across];
    }
  });
  pass(conv);
}

bool takes_pending(const Conv &conv) {
  const Method *method = &method_for(conv);
  return method == &WINOGRAD || (!conv.bfloat16 && (method == &DIRECT || method == &POINTWISE));
}

void convolve(const Conv &conv, Epilogue epilogue) {
  without_stride(conv, [&](const Conv &thin) {
    run(thin, &Conv::x, 1, &Conv::w, 1, [&](const Method &method, const Conv &c) { method.write_y(c, epilogue); });
  });
}

void deconvolve(const Conv &conv, Epilogue epilogue) {
  run(conv, &Conv::y, 1, &Conv::w, 0, [&](const Method &method, const Conv &c) { method.write_x(c, epilogue); });
}

void weight_gradient(const Conv &conv) {
  without_stride(conv, [](const Conv &thin) {
    run(thin, &Conv::x, 0, &Conv::y, 0, [](const Method &method, const Conv &c) { method.write_w(c); });
  });
}

extern "C" int has_bfloat16() { return HAS_BFLOAT16; }

// (the gradient of a convolution's output, weight, its input, window) -> that input's gradient
KERNEL(ConvolveGrad, 5) {
  ConvSettings window = record_of<ConvSettings>(args[3]);
  deconvolve(describe(args[4], args[1], args[0], window), {biased(nullptr, args[4].c).data()});
}
