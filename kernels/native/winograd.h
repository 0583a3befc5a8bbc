// The transforms of Winograd's F(4x4, 3x3) at the points 0, P, -P, Q, -Q and infinity (Lavin and Gray, 2016):
//   y = A' [(G w G') . (B' x B)] A, and so dw = G' [(A dy A') . (B' x B)] G.
// Each is one-dimensional, reads in[0..IN) and writes out[0..OUT), on one channel a lane.
#pragma once
#include "simd.h"

namespace winograd {

// The usual points, 1 and 2, save a few multiplications and have over twice the rounding error.
constexpr float P = 0.625f, P2 = P * P, Q = 1.5f, Q2 = Q * Q;
// For 0, P and Q: one over the product of the point's distances to the other finite points.
constexpr float AT_0 = 1 / (P2 * Q2), AT_P = 1 / (2 * P2 * (P2 - Q2)), AT_Q = 1 / (2 * Q2 * (Q2 - P2));

struct Input {  // B'
  static constexpr int IN = 6, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[4] - Q2 * in[2], b = in[3] - Q2 * in[1], c = in[4] - P2 * in[2], d = in[3] - P2 * in[1];
    out[0] = c - Q2 * (in[2] - P2 * in[0]);
    out[1] = a + P * b;
    out[2] = a - P * b;
    out[3] = c + Q * d;
    out[4] = c - Q * d;
    out[5] = in[5] - P2 * in[3] - Q2 * d;
  }
};

struct Weight {  // G
  static constexpr int IN = 3, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = (in[0] + P2 * in[2]) * AT_P, b = (in[0] + Q2 * in[2]) * AT_Q;
    out[0] = in[0] * AT_0;
    out[1] = a + P * AT_P * in[1];
    out[2] = a - P * AT_P * in[1];
    out[3] = b + Q * AT_Q * in[1];
    out[4] = b - Q * AT_Q * in[1];
    out[5] = in[2];
  }
};

struct Output {  // A'
  static constexpr int IN = 6, OUT = 4;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[1] + in[2], b = in[1] - in[2], c = in[3] + in[4], d = in[3] - in[4];
    out[0] = in[0] + a + c;
    out[1] = P * b + Q * d;
    out[2] = P2 * a + Q2 * c;
    out[3] = in[5] + P * P2 * b + Q * Q2 * d;
  }
};

struct OutputGrad {  // A
  static constexpr int IN = 4, OUT = 6;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = in[0] + P2 * in[2], b = in[1] + P2 * in[3], c = in[0] + Q2 * in[2], d = in[1] + Q2 * in[3];
    out[0] = in[0];
    out[1] = a + P * b;
    out[2] = a - P * b;
    out[3] = c + Q * d;
    out[4] = c - Q * d;
    out[5] = in[3];
  }
};

struct WeightGrad {  // G'
  static constexpr int IN = 6, OUT = 3;
  static INLINE void apply(const Vec *in, Vec *out) {
    Vec a = (in[1] + in[2]) * AT_P, b = (in[3] + in[4]) * AT_Q;
    out[0] = in[0] * AT_0 + a + b;
    out[1] = P * AT_P * (in[1] - in[2]) + Q * AT_Q * (in[3] - in[4]);
    out[2] = in[5] + P2 * a + Q2 * b;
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
