// One stage of a chain: y = activation(norm(product(source)) + skip). Each of the four parts may be absent.
// Or else a stage is one of the `Unary` kernels alone.
#pragma once
#include <cmath>
#include <list>

#include "conv.h"
#include "norm.h"

// For each `Unary`: (x, weights..., settings) -> y, and (the same, dy) -> the gradients of x and the weights.
using Body = void(const Tensors &);
Body LayerNormBody, LayerNormGradBody, GeluBody, GeluGradBody, GateBody, GateGradBody, WeighChannelsBody,
    WeighChannelsGradBody;
constexpr Body *UNARY[Unary::COUNT][2]{
    {},
    {LayerNormBody, LayerNormGradBody},
    {GeluBody, GeluGradBody},
    {GateBody, GateGradBody},
    {WeighChannelsBody, WeighChannelsGradBody},
};

// A stage's weights, or their gradients. Those that it lacks have no data.
struct Weights {
  Tensor w{}, bias{}, gamma{}, beta{}, slopes{};
  Tensors of_unary;

  Weights() = default;
  Weights(const StageSettings &row, const Tensor *&next) {
    while (of_unary.size() < row.unary_weights) of_unary.push_back(*next++);
    if (row.product) w = *next++;
    if (row.biased) bias = *next++;
    if (row.norm) gamma = *next++, beta = *next++;
    if (row.learned_slopes) slopes = *next++;
  }

  // How many tensors these stages take.
  static Index count(const std::vector<StageSettings> &rows) {
    Index total = 0;
    for (const StageSettings &row : rows)
      total += bool(row.product) + bool(row.biased) + 2 * bool(row.norm) + bool(row.learned_slopes) +
               row.unary_weights;
    return total;
  }
};

// What a stage reads: a value, or a product and what would turn it into that value.
struct Input : Tensor {
  std::vector<Pending> pending{};
};

struct Stage : Weights {
  const StageSettings row;
  Tensor mean{}, variance{};  // the running ones
  Tensor unary_settings{};

  Stage(const StageSettings &row, const Tensor *&weights, const Tensor *&state) : Weights(row, weights), row(row) {
    if (row.norm) mean = *state++, variance = *state++;
    if (row.unary) unary_settings = *state++;
  }

  Tensor shaped(float *data) const { return {data, Index(row.n), Index(row.c), Index(row.h), Index(row.w)}; }
  Index size() const { return shaped(nullptr).size(); }
  // Whether the output tells the backward pass all that it needs, so that the product need not be saved.
  bool needs_only_output() const { return !row.norm && !row.learned_slopes && row.slope >= 0; }
  // Whether the output is cheap to recompute from the product or the source, so that it need not be saved.
  bool is_recomputed() const { return !needs_only_output() && row.skip < 0; }
  // Whether nothing but a bias follows the product.
  bool is_product_alone() const { return row.product && needs_only_output() && row.slope == 1 && row.skip < 0; }

  // The whole stage in the product's one visit to y, with the running statistics folded in.
  void run_folded(const Input &x, Tensor skip, Tensor y) const {
    if (row.unary) return run_unary(false, x, {y});
    if (!row.product) return run_each(y.c, [&](Index c) { norm::forward(like(y, x), c, channel(c, skip), y.data); });
    std::vector<Affine> channels(y.c);
    for (Index c = 0; c < y.c; c++) {
      norm::Channel f = channel(c, skip);
      channels[c] = {f.scale, ((bias.data ? bias[c] : 0) - f.mean) * f.scale + f.shift, f.slope};
    }
    multiply(x, y, {channels.data(), skip});
  }

  // Saves the product in z, and the norm's means and then its variances in `moments`. y may have no data.
  void run_saving(const Input &x, Tensor skip, Tensor z, float *moments, Tensor y) const {
    if (needs_only_output()) return run_folded(x, skip, y);
    if (row.product) multiply(x, z, {biased(bias.data, y.c).data()});
    double size = z.n * z.area(), share = row.momentum;
    run_each(y.c, [&](Index c) {
      if (row.norm == Norm::FROZEN) moments[c] = mean[c], moments[y.c + c] = variance[c];
      if (row.norm == Norm::LIVE) {
        auto [batch_mean, batch_variance] = norm::statistics(z, c);
        moments[c] = batch_mean, moments[y.c + c] = batch_variance;
        mean[c] = (1 - share) * mean[c] + share * batch_mean;
        variance[c] = (1 - share) * variance[c] + share * batch_variance * size / std::max(size - 1, 1.);
      }
      if (y.data) norm::forward(z, c, channel(c, skip, moments), y.data);
    });
  }

  void recompute(Tensor z, const float *moments, Tensor y) const {
    run_each(y.c, [&](Index c) { norm::forward(z, c, channel(c, {}, moments), y.data); });
  }

  // The output of a recomputed stage, for one that `takes_pending`.
  Input pending(Tensor z, const float *moments) const {
    Input input{z};
    for (Index c = 0; c < z.c; c++) {
      norm::Channel f = channel(c, {}, moments);
      input.pending.push_back({f.mean, f.scale, f.shift, f.slope});
    }
    return input;
  }
  bool takes_pending(Tensor x) const {
    return row.product == Product::CONVOLUTION && ::takes_pending(describe({x}, w, shaped(nullptr)));
  }

  // From dy back to the product's output, and to all weights but w. If it `needs_only_output`, z is y, and
  // there is no skip.
  void run_backward(Tensor z, Tensor skip, const float *moments, const float *dy, float *dz, float *dskip,
                    const Weights &grads) const {
    if (z.area() == 1 && needs_only_output())
      return norm::sum_columns(z, grads.bias.data, [=, f = channel(0, {})](Index i, Index count) INLINED {
        Vec grad = f.gate(load(z.data + i, count), load(dy + i, count));
        if (dskip) store(dskip + i, grad, count);
        return store(dz + i, grad, count), grad;
      });
    std::vector<double> by_slope(z.c);
    run_each(z.c, [&](Index c) {
      norm::Channel f = channel(c, skip, moments);
      double inverse = row.norm ? 1 / (moments[z.c + c] + double(row.epsilon)) : 0;
      norm::Sums sums = norm::backward(z, c, f, row.norm == Norm::LIVE ? inverse : 0, dy, dz, dskip);
      if (grads.bias.data) grads.bias[c] = row.norm == Norm::LIVE ? 0 : sums.shift * f.scale;
      if (grads.gamma.data) grads.gamma[c] = sums.scale * std::sqrt(inverse), grads.beta[c] = sums.shift;
      by_slope[c] = sums.slope;
    });
    if (!grads.slopes.data) return;
    std::fill_n(grads.slopes.data, slopes.size(), 0.f);
    for (Index c = 0; c < z.c; c++) grads.slopes[c % slopes.size()] += by_slope[c];
  }

  // dx = the product's gradient + `earlier`, which may have no data.
  void write_x(Tensor dx, Tensor dz, Tensor earlier) const {
    std::vector<Affine> plain(view(dx, dz).c);
    Conv conv = describe({dx}, w, dz);
    (row.product == Product::TRANSPOSED ? convolve : deconvolve)(conv, {plain.data(), like(view(dx, dz), earlier)});
  }
  void write_w(const Input &x, Tensor dz, Tensor dw) const { weight_gradient(describe(x, dw, dz)); }

  // A unary stage's whole backward pass. `grads` may be empty.
  void differentiate_unary(Tensor x, Tensor dy, float *dx, Tensors grads) const {
    std::list<Scratch> unwanted;
    for (size_t i = grads.size(); i < of_unary.size(); i++)
      grads.push_back(like(of_unary[i], {unwanted.emplace_back(ceil_div(of_unary[i].size(), LANES)).floats()}));
    grads.insert(grads.begin(), {dy, unary_input({dx, x.n, x.c, x.h, x.w}, dy)});
    run_unary(true, x, grads);
  }

 private:
  // A dense layer before it has left a matrix. No unary kernel changes any size but the channels.
  static Tensor unary_input(Tensor x, Tensor y) { return {x.data, y.n, x.size() / (y.n * y.area()), y.h, y.w}; }

  // `rest` starts with y or dy.
  void run_unary(bool backward, Tensor x, const Tensors &rest) const {
    Tensors args{unary_input(x, rest[0])};
    args.insert(args.end(), of_unary.begin(), of_unary.end());
    args.push_back(unary_settings);
    args.insert(args.end(), rest.begin(), rest.end());
    UNARY[Index(row.unary)][backward](args);
  }

  static Tensor like(Tensor shape, Tensor data) { return {data.data, shape.n, shape.c, shape.h, shape.w}; }
  // A dense layer's input as a matrix.
  Tensor view(Tensor x, Tensor z) const {
    return row.product == Product::DENSE ? Tensor{x.data, z.n, w.c, 1, 1} : x;
  }

  Conv describe(const Input &x, Tensor w, Tensor z) const {
    if (row.product == Product::TRANSPOSED) return ::describe(z, w, x, row.window, row.bfloat16);
    Conv conv = ::describe(view(x, z), w, z, row.window, row.bfloat16);
    conv.pending = x.pending.empty() ? nullptr : x.pending.data();
    return conv;
  }
  void multiply(const Input &x, Tensor z, Epilogue epilogue) const {
    (row.product == Product::TRANSPOSED ? deconvolve : convolve)(describe(x, w, z), epilogue);
  }

  norm::Channel channel(Index c, Tensor skip, const float *moments = nullptr) const {
    float slope = row.learned_slopes ? slopes[slopes.size() > 1 ? c : 0] : row.slope;
    if (!row.norm) return {0, 1, 0, slope, skip.data};
    float centre = moments ? moments[c] : mean[c], spread = moments ? moments[Index(row.c) + c] : variance[c];
    return {centre, gamma[c] / std::sqrt(spread + row.epsilon), beta[c], slope, skip.data};
  }
};
