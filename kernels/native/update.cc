// The parts of a train step that touch every tensor, each as one operator. Tuples arrive flattened.
// The arithmetic is that of trainers/engine/optimizers.py.
#include <cmath>

#include "host.h"

namespace {

// The first `count` of `tensors`, in pieces that share out evenly whatever their sizes.
struct Pieces {
  struct Piece {
    Index tensor;
    Range span;
  };
  std::vector<Piece> all;

  Pieces(const Tensor *tensors, Index count) {
    constexpr Index FLOATS = 1 << 12;
    for (Index t = 0; t < count; t++)
      for (Index i = 0; i < tensors[t].size(); i += FLOATS) all.push_back({t, block_at(i, FLOATS, tensors[t].size())});
  }
};

// The inputs of both optimizers: (each weight's WeightSettings, the gradients' factor, the groups' rates,
// further scalars..., gradients..., weights..., state...), with `states` tensors of state for each weight.
// Calls update(a weight's state, rate, decay) for a function of (offset, count, gradient, weight) -> new weight.
template <class Update> void each_weight(const Tensors &args, Index scalars, Index states, Update update) {
  Tensor table = args[0], rates = args[2];
  const auto settings = records_of<WeightSettings>(table.data, table.size());
  expect_count("tensors", args.size(), 3 + scalars + (2 + states) * settings.size() + 1);
  const Tensor *grads = &args[3 + scalars], *weights = grads + table.n;
  Pieces pieces(weights, table.n);
  run_each(pieces.all.size(), [&, factor = args[1][0]](Index number) {
    auto [t, span] = pieces.all[number];
    auto next = update(weights + table.n + t, rates[settings[t].group], settings[t].decay);
    float *grad = grads[t].data, *weight = weights[t].data;
    each_vector(span.size(), [&, start = span.begin](Index i, Index count) INLINED {
      i += start;
      store(weight + i, next(i, count, load(grad + i, count) * factor, load(weight + i, count)), count);
    });
  });
  args.back()[0] = 0;
}

}  // namespace

// The scalar is the momentum, and the state the velocities.
KERNEL(Momentum, VARIES) {
  each_weight(args, 1, 1, [momentum = args[3][0]](const Tensor *state, float rate, float decay) {
    return [=, velocity = state->data](Index i, Index count, Vec grad, Vec weight) INLINED {
      Vec speed = load(velocity + i, count) * momentum + (grad + weight * decay);
      store(velocity + i, speed, count);
      return weight - rate * speed;
    };
  });
}

// The scalars are both betas, their powers, epsilon, and whether the decay is decoupled. The state is both moments.
KERNEL(Adam, VARIES) {
  float share1 = 1 - args[3][0], share2 = 1 - args[4][0], epsilon = args[7][0], decoupled = args[8][0];
  float correction = std::sqrt(1 - args[6][0]) / (1 - args[5][0]);
  each_weight(args, 6, 2, [=, tensors = args[0].n](const Tensor *state, float rate, float decay) {
    float *first = state->data, *second = state[tensors].data;
    // Factors, not a condition: with AVX-512, g++ 12.2 applies a scalar one to the first lane alone.
    float kept = 1 - decoupled * rate * decay, coupled = (1 - decoupled) * decay;
    return [=](Index i, Index count, Vec grad, Vec weight) INLINED {
      grad += weight * coupled;
      Vec m = load(first + i, count), v = load(second + i, count);
      m += (grad - m) * share1, v += (grad * grad - v) * share2;
      store(first + i, m, count), store(second + i, v, count);
      return weight * kept - rate * correction * m / (root(v) + epsilon);
    };
  });
}

// (tensors...) -> the sum of the squares of each
KERNEL(Squares, VARIES) {
  Tensor out = args.back();
  expect_count("tensors", args.size(), out.n + 1);
  Pieces pieces(args.data(), out.n);
  std::vector<double> parts(pieces.all.size()), sums(out.n);
  run_each(parts.size(), [&](Index number) {
    auto [t, span] = pieces.all[number];
    Vec total{};
    each_vector(span.size(), [&, from = args[t].data + span.begin](Index i, Index count) {
      total += load(from + i, count) * load(from + i, count);
    });
    parts[number] = sum(total);
  });
  for (size_t i = 0; i < parts.size(); i++) sums[pieces.all[i].tensor] += parts[i];
  std::copy(sums.begin(), sums.end(), out.data);
}

// (tensors...) -> all their values in one vector
KERNEL(Pack, VARIES) {
  float *to = args.back().data;
  for (size_t t = 0; t + 1 < args.size(); t++) to = std::copy_n(args[t].data, args[t].size(), to);
}

// (such a vector, the parameters that it overwrites...) -> nothing of use
KERNEL(Unpack, VARIES) {
  const float *from = args[0].data;
  for (size_t t = 1; t + 1 < args.size(); from += args[t++].size()) std::copy_n(from, args[t].size(), args[t].data);
  args.back()[0] = 0;
}
