// `Gelu` in runtime/blocks.py: x times the normal distribution's share below x.
#include "gelu.h"
#include "host.h"

namespace {

// y[i] = compute(i, count) for each vector of y.
template <class Compute> void fill_by_vectors(const Tensor &y, Compute compute) {
  constexpr Index PIECE = 1024 * LANES;
  run_each(ceil_div(y.size(), PIECE), [&](Index piece) {
    Range mine = block_at(piece * PIECE, PIECE, y.size());
    each_vector(mine.size(), [=, to = y.data](Index i, Index count) INLINED {
      store(to + mine.begin + i, compute(mine.begin + i, count), count);
    });
  });
}

}  // namespace

// (x, no settings) -> y
KERNEL(Gelu, 3) {
  fill_by_vectors(args[2], [from = args[0].data](Index i, Index count) INLINED {
    Vec x = load(from + i, count);
    return x * normal_distribution(x).first;
  });
}

// (the same, dy) -> dx
KERNEL(GeluGrad, 4) {
  fill_by_vectors(args[3], [from = args[0].data, dy = args[2].data](Index i, Index count) INLINED {
    Vec x = load(from + i, count);
    auto [share, density] = normal_distribution(x);
    return load(dy + i, count) * (share + x * density);
  });
}
