// `Attention` in nets/attention.py, on one query a lane.
#include <cmath>

#include "frame.h"
#include "matmul.h"
#include "stage.h"

namespace {

struct AttentionSettings {
  float heads, scale, width;  // the scale is the logits'
};

// softmax(queries keys' scale + bias) values, for each head. All but the bias (n, 1, 1, k) are (n, tokens, width).
void attend(Tensor queries, Tensor keys, Tensor values, Tensor bias, Index heads, float scale, Tensor y) {
  const Index width = y.h, depth = width / heads, panels = ceil_div(y.c, PANEL);
  std::vector<Index> tokens = steps(keys.c, width), channels = steps(depth, 1);
  run_each(y.n * heads * panels, [&](Index job) {
    Index n = job / panels / heads, first = job / panels % heads * depth;
    Range mine = block_at(job % panels * PANEL, PANEL, y.c);
    Scratch mixed(2 * depth), weights(2 * keys.c);
    each_vector(mine.size(), [&](Index i, Index count) {
      to_lanes(queries.plane(n, mine.begin + i) + first, width, count, depth, mixed + i / LANES, 2);
    });
    Indexed by_key{keys.plane(n, 0) + first, tokens.data(), channels.data()};
    multiply(by_key, mixed, weights, keys.c, depth, mine.size(), false);
    Vec totals[2] = {};
    for (Index v = 0; v < vectors_for(mine.size()); v++) {
      Vec *own = weights + v, top = splat(-INFINITY), total{};
      for (Index k = 0; k < keys.c; k++) top = high(top, own[2 * k] = own[2 * k] * scale + bias.plane(n, 0)[k]);
      for (Index k = 0; k < keys.c; k++) total += own[2 * k] = exponential(own[2 * k] - top);
      totals[v] = total;
    }
    Indexed by_channel{values.plane(n, 0) + first, channels.data(), tokens.data()};
    multiply(by_channel, weights, mixed, depth, keys.c, mine.size(), false);
    each_vector(mine.size(), [&](Index i, Index count) {
      each_in_planes(y.plane(n, mine.begin + i) + first, width, count, depth,
                     [&](Index c) { return mixed[2 * c + i / LANES] / totals[i / LANES]; });
    });
  });
}

}  // namespace

// (queries, keys, values, a bias, the four dense layers' weights..., settings) -> y
// The settings are AttentionSettings, and then each layer's StageSettings.
KERNEL(Attend, VARIES) {
  const Tensor y = args.back();
  const auto [settings, rows] = head_and_records_of<AttentionSettings, StageSettings>(args.end()[-2]);
  const std::vector<Stage> layers = layers_of(rows, args, 4);
  auto scratch_for = [&](Index i) { return Scratch(ceil_div(args[i].size(), LANES)); };
  auto matrix = [](Tensor tokens) { return Tensor{tokens.data, tokens.n * tokens.c, tokens.h, 1, 1}; };
  Scratch memory[] = {scratch_for(0), scratch_for(1), scratch_for(2)};
  Tensor parts[3];
  for (Index i = 0; i < 3; i++) {
    (parts[i] = args[i]).data = memory[i].floats();
    layers[i].run_folded({args[i]}, {}, matrix(parts[i]));
  }
  // In place of the queries: a job reads only those that it overwrites.
  attend(parts[0], parts[1], parts[2], args[3], settings.heads, settings.scale, parts[0]);
  layers[3].run_folded({parts[0]}, {}, matrix(y));
}
