// Convolution y = w * x and its two gradients, by two methods. A bias may be null.
#pragma once
#include "host.h"

struct Conv {
  Tensor x, w, y;  // (n, c, h, w), (k, c, kernel h, kernel w) and (n, k, h', w'); each pass writes one
  Index stride_h, stride_w, dilation_h, dilation_w, top, left;
};

namespace direct {  // any kernel size, stride and dilation
void write_y(const Conv &conv, const float *bias);
void write_x(const Conv &conv, const float *bias);
void write_w(const Conv &conv);
}  // namespace direct

namespace winograd {  // 3x3 at stride 1, with a quarter of the multiplications
void write_y(const Conv &conv, const float *bias);
void write_x(const Conv &conv, const float *bias);
void write_w(const Conv &conv);
}  // namespace winograd
