// One stage of a chain: y = activation(norm(product(source)) + skip). Each of the four parts may be absent.
#pragma once
#include <cmath>

#include "conv.h"
#include "norm.h"

// A row of the table that `Stage.row` in stages.py writes.
struct Row {
  float product, source, skip, n, c, h, w, window[6], bfloat16, biased, norm, epsilon, momentum, learned, slope;
};

inline std::vector<Row> rows_of(const float *table, Index size) {
  std::vector<Row> rows(size * sizeof(float) / sizeof(Row));
  std::memcpy(rows.data(), table, rows.size() * sizeof(Row));
  return rows;
}

enum Product { NO_PRODUCT, CONVOLUTION, TRANSPOSED, DENSE_LAYER };
enum Norm { NO_NORM, FROZEN, LIVE };

// A stage's weights, or their gradients. Those that it lacks have no data.
struct Weights {
  Tensor w{}, bias{}, gamma{}, beta{}, slopes{};

  Weights() = default;
  Weights(const Row &row, const Tensor *&next) {
    if (row.product) w = *next++;
    if (row.biased) bias = *next++;
    if (row.norm) gamma = *next++, beta = *next++;
    if (row.learned) slopes = *next++;
  }
};

// What a stage reads: a value, or a product and what would turn it into that value.
struct Input : Tensor {
  std::vector<Pending> pending{};
};

struct Stage : Weights {
  const Row row;
  Tensor mean{}, variance{};  // the running ones

  Stage(const Row &row, const Tensor *&weights, const Tensor *&state) : Weights(row, weights), row(row) {
    if (row.norm) mean = *state++, variance = *state++;
  }

  Tensor shaped(float *data) const { return {data, Index(row.n), Index(row.c), Index(row.h), Index(row.w)}; }
  Index size() const { return shaped(nullptr).size(); }
  // Whether the output tells the backward pass all that it needs, so that the product's own need not be kept.
  bool is_plain() const { return !row.norm && !row.learned && row.slope >= 0; }
  // Whether the output is soon made again from the product or the source, so that it need not be kept.
  bool is_derived() const { return !is_plain() && row.skip < 0; }
  bool is_bare() const { return row.product && is_plain() && row.slope == 1 && row.skip < 0; }

  // All of it in the product's one visit to y, with the running statistics.
  void run_folded(const Input &x, Tensor skip, Tensor y) const {
    if (!row.product) return run_each(y.c, [&](Index c) { norm::forward(like(y, x), c, channel(c, skip), y.data); });
    std::vector<Affine> channels(y.c);
    for (Index c = 0; c < y.c; c++) {
      norm::Channel f = channel(c, skip);
      channels[c] = {f.scale, ((bias.data ? bias[c] : 0) - f.mean) * f.scale + f.shift, f.slope};
    }
    multiply(x, y, {channels.data(), skip});
  }

  // Keeps the product in z, and the means and then the variances that were used in `used`. y may have no data.
  void run_kept(const Input &x, Tensor skip, Tensor z, float *used, Tensor y) const {
    if (is_plain()) return run_folded(x, skip, y);
    if (row.product) multiply(x, z, {biased(bias.data, y.c).data()});
    double size = z.n * z.area(), share = row.momentum;
    run_each(y.c, [&](Index c) {
      if (row.norm == FROZEN) used[c] = mean[c], used[y.c + c] = variance[c];
      if (row.norm == LIVE) {
        auto [centre, spread] = norm::statistics(z, c);
        used[c] = centre, used[y.c + c] = spread;
        mean[c] = (1 - share) * mean[c] + share * centre;
        variance[c] = (1 - share) * variance[c] + share * spread * size / std::max(size - 1, 1.);
      }
      if (y.data) norm::forward(z, c, channel(c, skip, used), y.data);
    });
  }

  void run_again(Tensor z, const float *used, Tensor y) const {
    run_each(y.c, [&](Index c) { norm::forward(z, c, channel(c, {}, used), y.data); });
  }

  // The output of a derived stage, for one that `takes_pending`.
  Input pending(Tensor z, const float *used) const {
    Input input{z};
    for (Index c = 0; c < z.c; c++) {
      norm::Channel f = channel(c, {}, used);
      input.pending.push_back({f.mean, f.scale, f.shift, f.slope});
    }
    return input;
  }
  bool takes_pending(Tensor x) const {
    return row.product == CONVOLUTION && ::takes_pending(describe({x}, w, shaped(nullptr)));
  }

  // From dy back to the product's output, and to all weights but w. A plain stage takes y for z, and no skip.
  void run_back(Tensor z, Tensor skip, const float *used, const float *dy, float *dz, float *dskip,
                const Weights &grads) const {
    std::vector<double> by_slope(z.c);
    run_each(z.c, [&](Index c) {
      norm::Channel f = channel(c, skip, used);
      double inverse = row.norm ? 1 / (used[z.c + c] + double(row.epsilon)) : 0;
      norm::Sums sums = norm::backward(z, c, f, row.norm == LIVE ? inverse : 0, dy, dz, dskip);
      if (grads.bias.data) grads.bias[c] = row.norm == LIVE ? 0 : sums.shift * f.scale;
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
    (row.product == TRANSPOSED ? convolve : deconvolve)(conv, {plain.data(), like(view(dx, dz), earlier)});
  }
  void write_w(const Input &x, Tensor dz, Tensor dw) const { weight_gradient(describe(x, dw, dz)); }

 private:
  static Tensor like(Tensor shape, Tensor data) { return {data.data, shape.n, shape.c, shape.h, shape.w}; }
  Tensor view(Tensor x, Tensor z) const { return row.product == DENSE_LAYER ? Tensor{x.data, z.n, w.c, 1, 1} : x; }

  Conv describe(const Input &x, Tensor w, Tensor z) const {
    if (row.product == TRANSPOSED) return ::describe(z, w, x, row.window, row.bfloat16);
    Conv conv = ::describe(view(x, z), w, z, row.window, row.bfloat16);
    conv.pending = x.pending.empty() ? nullptr : x.pending.data();
    return conv;
  }
  void multiply(const Input &x, Tensor z, Finish finish) const {
    (row.product == TRANSPOSED ? deconvolve : convolve)(describe(x, w, z), finish);
  }

  norm::Channel channel(Index c, Tensor skip, const float *used = nullptr) const {
    float slope = row.learned ? slopes[slopes.size() > 1 ? c : 0] : row.slope;
    if (!row.norm) return {0, 1, 0, slope, skip.data};
    float centre = used ? used[c] : mean[c], spread = used ? used[Index(row.c) + c] : variance[c];
    return {centre, gamma[c] / std::sqrt(spread + row.epsilon), beta[c], slope, skip.data};
  }
};

// The layers that a kernel has taken in, whose rows follow its `own` settings. None has a norm.
inline std::vector<Stage> stages_of(const Tensor &settings, Index own, const Tensor *weights) {
  std::vector<Stage> stages;
  const Tensor *state = nullptr;
  for (const Row &row : rows_of(&settings[own], settings.size() - own)) stages.emplace_back(row, weights, state);
  return stages;
}
