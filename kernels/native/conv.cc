// The entry points of convolution and transposed convolution, which is convolution's input gradient.
#include "conv.h"

#include <cmath>
#include <stdexcept>

namespace {

// `settings` holds the strides, the dilations, and the top and left padding.
Conv describe(Tensor x, Tensor w, Tensor y, Tensor settings) {
  bool depthwise = w.c == 1 && x.c == y.c;
  if ((x.c != w.c && !depthwise) || y.c != w.n || x.n != y.n) throw std::invalid_argument("shapes disagree");
  Conv conv{x, w, y, Index(settings[0]), Index(settings[1]), Index(settings[2]), Index(settings[3]), 0, 0};
  conv.top = leading_padding(settings[4], x.h, y.h, (w.h - 1) * conv.dilation_h + 1, conv.stride_h);
  conv.left = leading_padding(settings[5], x.w, y.w, (w.w - 1) * conv.dilation_w + 1, conv.stride_w);
  return conv;
}

const Method &method_for(const Conv &conv) {
  if (conv.w.c != conv.x.c) return DEPTHWISE;
  bool dense = conv.stride_h * conv.stride_w * conv.dilation_h * conv.dilation_w == 1;
  // With few input channels, as in a first layer, Winograd's transforms cost more than they save.
  return dense && conv.w.h == 3 && conv.w.w == 3 && conv.w.c >= 8 ? WINOGRAD : DIRECT;
}

void write_y(const Conv &conv, Finish finish) { method_for(conv).write_y(conv, finish); }
void write_x(const Conv &conv, const float *bias) { method_for(conv).write_x(conv, bias); }
void write_w(const Conv &conv) { method_for(conv).write_w(conv); }

}  // namespace

// (input, weight, bias, settings) -> output
KERNEL(Convolve) { write_y(describe(args[0], args[1], args[4], args[3]), {args[2].data}); }
KERNEL(Deconvolve) { write_x(describe(args[4], args[1], args[0], args[3]), args[2].data); }

// Convolve and then FrozenNorm, in one visit to the output.
// (input, weight, bias, settings, gamma, beta, slope, mean, variance, the norm's settings) -> output
KERNEL(ConvolveNorm) {
  Tensor bias = args[2], gamma = args[4], beta = args[5], slopes = args[6], mean = args[7], y = args[10];
  std::vector<float> shift(y.c), scale(y.c), slope(y.c);
  for (Index k = 0; k < y.c; k++) {
    scale[k] = gamma[k] / std::sqrt(args[8][k] + args[9][0]);
    shift[k] = (bias[k] - mean[k]) * scale[k] + beta[k];
    slope[k] = slopes[k % slopes.size()];
  }
  write_y(describe(args[0], args[1], y, args[3]), {shift.data(), scale.data(), slope.data()});
}

// (output gradient, weight, input, settings) -> input gradient
KERNEL(ConvolveGrad) { write_x(describe(args[4], args[1], args[0], args[3]), nullptr); }
KERNEL(DeconvolveGrad) { write_y(describe(args[0], args[1], args[4], args[3]), {}); }

// (x, weight, y, settings) -> weight gradient, where one of x and y is a gradient
KERNEL(WeightGrad) { write_w(describe(args[0], args[4], args[2], args[3])); }

// (output gradient, bias) -> bias gradient
KERNEL(BiasGrad) {
  Tensor dy = args[0], dbias = args[2];
  run_shares(dy.c, [&](Range channels) {
    for (Index c = channels.begin; c < channels.end; c++) {
      Vec total{};
      for (Index n = 0; n < dy.n; n++) {
        Vec plane{};
        each_vector(dy.area(), [&](Index i, Index count) { plane += load(dy.plane(n, c) + i, count); });
        total += plane;
      }
      dbias[c] = sum(total);
    }
  });
}
