// The records, enums and constants that arrive from Python, where kernels/layouts.py declares and explains them.
// Every build asserts that the two files agree in each name, value, type, offset and size.
#pragma once
#include <cstddef>
#include <type_traits>

constexpr int SAVED_ALIGNMENT = 16;

// Not `enum class`: these are compared with a record's floats.
struct Product {
  enum { NONE, CONVOLUTION, TRANSPOSED, DENSE, COUNT };
};
struct Norm {
  enum { NONE, FROZEN, LIVE, COUNT };
};

struct ConvSettings {
  float stride_h, stride_w, dilation_h, dilation_w, top, left;
};

struct PoolSettings {
  float height, width, stride_h, stride_w, top, left;
};

struct StageSettings {
  float product, source, skip, n, c, h, w;
  ConvSettings window;
  float bfloat16, biased, norm, epsilon, momentum, learned_slopes, slope;
};

struct ChainSettings {
  float saves, defers_input_grad;
};

struct WeightSettings {
  float group, decay;
};
