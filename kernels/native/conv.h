// Convolution y = w * x and its two gradients, by five methods.
#pragma once
#include "host.h"

// A BatchNorm and an activation that an input has yet to go through.
template <class Value> struct PendingOf {
  Value mean{}, scale{}, shift{}, slope{};
  INLINE Vec operator()(Vec x) const { return activate((x - mean) * scale + shift, slope); }
};
using Pending = PendingOf<float>;  // of one channel

struct Conv {
  Tensor x, w, y;  // (n, c, h, w), (k, c, kernel h, kernel w) and (n, k, h', w'); each pass writes one
  Index stride_h, stride_w, dilation_h, dilation_w, top, left;
  bool bfloat16 = false;  // products may be rounded to it. To a method other than Winograd's: its inputs are pairs
  const Pending *pending = nullptr;  // for each channel of x, where `takes_pending`

  // Calls visit with what turns values of channel c into those that are meant.
  template <class Visit> INLINE void with_channel(Index c, Visit visit) const {
    if (pending) visit(pending[c]);
    else visit([](Vec v) { return v; });
  }
};

// A scale, a shift and an activation, which is a slope on the negative side.
template <class Value> struct AffineOf {
  Value scale = Value{} + 1, shift{}, slope = Value{} + 1;
  INLINE Vec linear(Vec sum) const { return sum * scale + shift; }
  INLINE Vec activated(Vec z) const { return activate(z, slope); }
};
using Affine = AffineOf<float>;  // of one channel

struct AffineLanes : AffineOf<Vec> {  // of one channel a lane
  AffineLanes(const Affine *channels, Index count) {
    for (Index i = 0; i < count; i++)
      scale[i] = channels[i].scale, shift[i] = channels[i].shift, slope[i] = channels[i].slope;
  }
};

// The channels that only add a bias, which may be null.
inline std::vector<Affine> biased(const float *bias, Index count) {
  std::vector<Affine> channels(count);
  for (Index k = 0; bias && k < count; k++) channels[k].shift = bias[k];
  return channels;
}

// What is applied to a convolution's sums as they are stored: y = activated(linear(sum) + skip).
// `skip` has y's shape, or no data.
struct Epilogue {
  const Affine *channels;
  Tensor skip{};

  // Stores `count` sums of channel k, from the pixel at `offset` in channel 0.
  INLINE void write_row(const Tensor &y, Index k, Index offset, Index count, const float *sums) const {
    offset += k * y.area();
    each_vector(count, [=, f = channels[k], to = y.data, beside = skip.data](Index i, Index n) INLINED {
      Vec z = f.linear(load(sums + i, n));
      store(to + offset + i, f.activated(beside ? z + load(beside + offset + i, n) : z), n);
    });
  }

  // Stores sums[i * step] of the vector of channels from k on, at `count` pixels from `offset` in channel 0.
  void write(const Tensor &y, Index k, Index offset, Index count, const Vec *sums, Index step = 1) const {
    Index planes = std::min(LANES, y.c - k);
    AffineLanes f(channels + k, planes);
    if (skip.data) f.slope = splat(1);
    each_in_planes(y.plane(0, k) + offset, y.area(), planes, count,
                   [=](Index i) INLINED { return f.activated(f.linear(sums[i * step])); });
    for (Index c = k; skip.data && c < k + planes; c++) {
      float *to = y.plane(0, c) + offset, *from = skip.plane(0, c) + offset;
      each_vector(count, [=, own = channels[c]](Index i, Index n) INLINED {
        store(to + i, own.activated(load(to + i, n) + load(from + i, n)), n);
      });
    }
  }
};

// Floats rounded up to an odd number of cache lines. Arrays a power of two apart would evict each other.
constexpr Index odd_lines(Index floats) { return (ceil_div(floats, 16) | 1) * 16; }

// Each method writes y, x or w from the other two.
struct Method {
  void (*write_y)(const Conv &, Epilogue);
  void (*write_x)(const Conv &, Epilogue);
  void (*write_w)(const Conv &);
};

extern const Method DIRECT;     // any kernel size, stride and dilation
extern const Method POINTWISE;  // 1x1 at stride 1, without padding
extern const Method DENSE;      // the same on 1x1 images
extern const Method WINOGRAD;   // 3x3 at stride 1, with a quarter of the multiplications
extern const Method DEPTHWISE;  // w is (c, 1, kernel h, kernel w)

Conv describe(Tensor x, Tensor w, Tensor y, const ConvSettings &window, bool bfloat16 = false);

// Whether the convolution's method can apply a `Pending` as it reads x.
bool takes_pending(const Conv &conv);

// The three passes, each by the best method.
void convolve(const Conv &conv, Epilogue epilogue);
void deconvolve(const Conv &conv, Epilogue epilogue);
void weight_gradient(const Conv &conv);
