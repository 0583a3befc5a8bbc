// The choice of a method for each convolution. A transposed one is an ordinary one's input gradient.
#include "conv.h"

#include <stdexcept>

static const Method &method_for(const Conv &conv) {
  if (conv.w.c != conv.x.c) return DEPTHWISE;
  if (conv.stride_h * conv.stride_w * conv.dilation_h * conv.dilation_w > 1) return DIRECT;
  if (conv.w.area() == 1 && conv.x.area() == conv.y.area()) return conv.x.area() == 1 ? DENSE : POINTWISE;
  // With few input channels, as in a first layer, Winograd's transforms cost more than they save.
  return conv.w.h == 3 && conv.w.w == 3 && conv.w.c >= 8 ? WINOGRAD : DIRECT;
}

Conv describe(Tensor x, Tensor w, Tensor y, const float *window) {
  bool depthwise = w.c == 1 && x.c == y.c;
  if ((x.c != w.c && !depthwise) || y.c != w.n || x.n != y.n) throw std::invalid_argument("shapes disagree");
  Conv conv{x, w, y, Index(window[0]), Index(window[1]), Index(window[2]), Index(window[3]), 0, 0};
  conv.top = leading_padding(window[4], x.h, y.h, (w.h - 1) * conv.dilation_h + 1, conv.stride_h);
  conv.left = leading_padding(window[5], x.w, y.w, (w.w - 1) * conv.dilation_w + 1, conv.stride_w);
  return conv;
}

void convolve(const Conv &conv, Finish finish) { method_for(conv).write_y(conv, finish); }
void deconvolve(const Conv &conv, Finish finish) { method_for(conv).write_x(conv, finish); }
void weight_gradient(const Conv &conv) { method_for(conv).write_w(conv); }

// (the gradient of a convolution's output, weight, its input, window) -> that input's gradient
KERNEL(ConvolveGrad) {
  deconvolve(describe(args[4], args[1], args[0], args[3].data), {biased(nullptr, args[4].c).data()});
}
