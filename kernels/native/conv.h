// Convolution y = w * x and its two gradients, by three methods. A bias may be null.
#pragma once
#include "host.h"

struct Conv {
  Tensor x, w, y;  // (n, c, h, w), (k, c, kernel h, kernel w) and (n, k, h', w'); each pass writes one
  Index stride_h, stride_w, dilation_h, dilation_w, top, left;
};

INLINE Vec load_bias(const float *bias, Index channel, Index channels) {
  return bias ? load(bias + channel, std::min(LANES, channels - channel)) : Vec{};
}

// What becomes of each sum of y before it is stored: activation(sum * scale + shift), where the activation is a
// slope on the negative side. Each array has a value for each channel, or is null for none.
struct Finish {
  const float *shift = nullptr, *scale = nullptr, *slope = nullptr;

  // The function for the vector of channels that starts at `channel`.
  INLINE auto at(Index channel, Index channels) const {
    Vec plus = load_bias(shift, channel, channels);
    Vec times = scale ? load_bias(scale, channel, channels) : splat(1);
    Vec below = slope ? load_bias(slope, channel, channels) : splat(1);
    return [=](Vec sum) __attribute__((always_inline)) {
      Vec z = sum * times + plus;
      return z > 0 ? z : z * below;
    };
  }
};

// Floats rounded up to an odd number of cache lines. Arrays a power of two apart would evict each other.
constexpr Index odd_lines(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Each method writes y, x or w from the other two.
struct Method {
  void (*write_y)(const Conv &, Finish);
  void (*write_x)(const Conv &, const float *bias);
  void (*write_w)(const Conv &);
};

extern const Method DIRECT;     // any kernel size, stride and dilation
extern const Method WINOGRAD;   // 3x3 at stride 1, with a quarter of the multiplications
extern const Method DEPTHWISE;  // w is (c, 1, kernel h, kernel w)
