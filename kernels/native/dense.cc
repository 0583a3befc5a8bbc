// A dense layer, as a 1x1 convolution of 1x1 images: y (n x k) = x (n x c) * transposed w (k x c).
#include "conv.h"
#include "frame.h"
#include "matmul.h"

namespace dense {
namespace {

constexpr Index DEPTH = 256;      // a panel this long stays in L1
constexpr Index MOST_ROWS = 384;  // of a job, which then stay in L2 from one panel to the next

// out (n x c) = a (n x depth) * b, where b is (depth x c), or (c x depth) if `transposed`.
void product(Indexed a, Index depth, const float *b, bool transposed, const Tensor &out, Epilogue epilogue) {
  Index panels = ceil_div(out.c, PANEL);
  Index splits = std::clamp(ceil_div(2 * thread_count() - 1, panels), ceil_div(out.n, MOST_ROWS), out.n);
  run_shares(panels * splits, [&](Range jobs) {
    Scratch sums(2 * ceil_div(out.n, splits));
    Vec panel[2 * DEPTH];
    for (Index job = jobs.begin; job < jobs.end; job++) {
      Range mine = share(out.n, job / panels, splits);
      Index first = job % panels * PANEL, width = std::min(PANEL, out.c - first);
      for (Index k = 0; k < depth; k += DEPTH) {
        Index length = std::min(DEPTH, depth - k);
        each_vector(width, [&](Index j, Index count) {
          Vec *to = panel + j / LANES;
          if (transposed) to_lanes(b + (first + j) * depth + k, depth, count, length, to, 2);
          else for (Index i = 0; i < length; i++) to[2 * i] = load(b + (k + i) * out.c + first + j, count);
        });
        multiply(a.from(mine.begin, k), panel, sums, mine.size(), length, width, k > 0);
      }
      each_vector(width, [&](Index j, Index count) {
        AffineLanes f(epilogue.channels + first + j, count);
        for (Index i = 0, at = mine.begin * out.c + first + j; i < mine.size(); i++, at += out.c) {
          Vec z = f.linear(sums[2 * i + j / LANES]);
          store(out.data + at, f.activated(epilogue.skip.data ? z + load(epilogue.skip.data + at, count) : z), count);
        }
      });
    }
  });
}

}  // namespace

void write_y(const Conv &c, Epilogue epilogue) {
  product(Plain{c.x}.matrix(c.bfloat16), c.x.c, c.w.data, true, c.y, epilogue);
}

void write_x(const Conv &c, Epilogue epilogue) {
  product(Plain{c.y}.matrix(c.bfloat16), c.y.c, c.w.data, false, c.x, epilogue);
}

void write_w(const Conv &c) {
  product(Transposed(c.y).matrix(c.bfloat16), c.y.n, c.x.data, false, c.w, {biased(nullptr, c.w.c).data()});
}

}  // namespace dense

const Method DENSE{dense::write_y, dense::write_x, dense::write_w};
