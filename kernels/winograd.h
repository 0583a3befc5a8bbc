// The transforms of Winograd's F(4x4, 3x3) at the points 0, 1, -1, 2, -2 and infinity (Lavin and Gray, 2016):
//   y = A' [(G w G') . (B' x B)] A, and so dw = G' [(A dy A') . (B' x B)] G.
// Each is one-dimensional, reads in[0..IN) and writes out[0..OUT), on one channel a lane.
#pragma once
#include "simd.h"

namespace winograd {

struct Input {  // B'
  static constexpr int IN = 6, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[4] - 4 * in[2], b = in[3] - 4 * in[1], c = in[4] - in[2], d = in[3] - in[1];
    out[0] = 4 * (in[0] - in[2]) + c;
    out[1] = a + b;
    out[2] = a - b;
    out[3] = c + 2 * d;
    out[4] = c - 2 * d;
    out[5] = in[5] - in[3] - 4 * d;
  }
};

struct Weight {  // G
  static constexpr int IN = 3, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = (in[0] + in[2]) * (-1.f / 6), b = in[0] * (1.f / 24) + in[2] * (1.f / 6);
    out[0] = in[0] * 0.25f;
    out[1] = a - in[1] * (1.f / 6);
    out[2] = a + in[1] * (1.f / 6);
    out[3] = b + in[1] * (1.f / 12);
    out[4] = b - in[1] * (1.f / 12);
    out[5] = in[2];
  }
};

struct Output {  // A'
  static constexpr int IN = 6, OUT = 4;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[1] + in[2], b = in[1] - in[2], c = in[3] + in[4], d = in[3] - in[4];
    out[0] = in[0] + a + c;
    out[1] = b + 2 * d;
    out[2] = a + 4 * c;
    out[3] = b + 8 * d + in[5];
  }
};

struct OutputGrad {  // A
  static constexpr int IN = 4, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[0] + in[2], b = in[1] + in[3], c = in[0] + 4 * in[2], d = in[1] + 4 * in[3];
    out[0] = in[0];
    out[1] = a + b;
    out[2] = a - b;
    out[3] = c + 2 * d;
    out[4] = c - 2 * d;
    out[5] = in[3];
  }
};

struct WeightGrad {  // G'
  static constexpr int IN = 6, OUT = 3;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = (in[1] + in[2]) * (-1.f / 6), b = in[3] + in[4];
    out[0] = in[0] * 0.25f + a + b * (1.f / 24);
    out[1] = (in[2] - in[1]) * (1.f / 6) + (in[3] - in[4]) * (1.f / 12);
    out[2] = a + b * (1.f / 6) + in[5];
  }
};

// Applies T down the columns and along the rows of the square read(i, j), and calls write(i, j, value).
template <class T, class Read, class Write> INLINE void transform(Read read, Write write) {
  Vec half[T::OUT][T::IN], in[T::IN], out[T::OUT];
  UNROLL for (int j = 0; j < T::IN; j++) {
    UNROLL for (int i = 0; i < T::IN; i++) in[i] = read(i, j);
    T::apply(in, out);
    UNROLL for (int i = 0; i < T::OUT; i++) half[i][j] = out[i];
  }
  UNROLL for (int i = 0; i < T::OUT; i++) {
    T::apply(half[i], out);
    UNROLL for (int j = 0; j < T::OUT; j++) write(i, j, out[j]);
  }
}

}  // namespace winograd
