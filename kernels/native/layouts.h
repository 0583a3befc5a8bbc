// The records, enums and constants that arrive from Python, where kernels/layouts.py declares and explains them.
// Every build asserts that the two files agree in each name, value, type, offset and size.
#pragma once
#include <cstddef>
#include <cstdint>
#include <type_traits>

constexpr int SAVED_ALIGNMENT = 16;
constexpr int VIEW_AXES = 6;

// Not `enum class`: these are compared with a record's floats.
struct Product {
  enum { NONE, CONVOLUTION, TRANSPOSED, DENSE, COUNT };
};
struct Unary {
  enum { NONE, LayerNorm, Gelu, Gate, WeighChannels, COUNT };
};
struct Norm {
  enum { NONE, FROZEN, LIVE, COUNT };
};

struct Kind {
  enum { PRODUCT, WINOGRAD, DEPTHWISE, MAX_POOL, RESIZE, MAP, LAYER_NORM, MOMENTS, ATTENTION, COUNT };
};
struct Operation {
  enum { COPY, SLOPE, GELU, SIGMOID, RELU6, HARD_SIGMOID, HARD_SWISH, ADD, SUBTRACT, MULTIPLY, DIVIDE, COUNT };
};

struct ConvSettings {
  float stride_h, stride_w, dilation_h, dilation_w, top, left;
};

struct PoolSettings {
  float height, width, stride_h, stride_w, top, left;
};

struct StageSettings {
  float unary, unary_weights, product, source, skip, n, c, h, w;
  ConvSettings window;
  float bfloat16, biased, norm, epsilon, momentum, learned_slopes, slope;
};

struct ChainSettings {
  float saves, defers_input_grad;
};

struct WeightSettings {
  float group, decay;
};

struct ViewRecord {
  int64_t base, offset, size[VIEW_AXES], stride[VIEW_AXES];
};

struct StepRecord {
  int64_t kind, first_view, source_count, operation, weights, constants, bfloat16;
  int64_t height, width, stride_h, stride_w, dilation_h, dilation_w, top, left;
};
