// `Attend` in nets/attention.py, on one query a lane: out = softmax(queries keys' scale + mask + bias) values.
#include "frame.h"
#include "matmul.h"
#include "steps.h"

namespace attention {
namespace {

// The first four are (n, heads, tokens, depth). The mask and the bias may have no data. They are (n, heads, queries,
// keys), with a stride of 0 where they are constant, and their first axis repeats.
struct Problem {
  View out, queries, keys, values, mask, bias;
  float scale;
  bool bfloat16 = false;  // for the forward pass alone, and an even depth
};

// One thread's work on one head of one sample. A panel's tensors are [key or channel][2 vectors of queries].
struct Head {
  const Problem &p;
  const Index depth = p.out.c(), count = p.keys.w();
  const std::vector<Index> tokens = steps(count, depth), channels = steps(depth, 1);
  Scratch panel{2 * depth}, shares{2 * count}, copies{ceil_div(2 * count * depth, LANES)};
  float *const keys = copies.floats(), *const values = keys + count * depth;
  Index n = -1, head = -1;

  // Where they lie, a head's rows are often a power of two apart, and would evict each other.
  void choose(Index number) {
    if (number == n * p.out.h() + head && n >= 0) return;
    n = number / p.out.h(), head = number % p.out.h();
    for (auto [view, to] : {std::pair{&p.keys, keys}, {&p.values, values}}) {
      const float *from = view->at(n, head, 0);
      for (Index k = 0, length = depth, step = view->stride[2], end = count; k < end; k++)
        copy(from + k * step, length, to + k * length);
    }
    if (!p.bfloat16) return;
    for (Index k = 0; k < count; k++) pair_neighbours(keys + k * depth, depth, keys + k * depth);
    for (Index k = 0; k < count; k += 2)
      each_vector(depth, [=, from = values + k * depth](Index c, Index lanes) INLINED {
        const Vec second = k + 1 < count ? load(from + depth + c, lanes) : Vec{};
        store(values + k / 2 * depth + c, pair_of(load(from + c, lanes), second), lanes);
      });
  }

  // In bfloat16, makes pairs of a panel's rows. Returns how many rows that leaves.
  Index narrowed(Vec *rows, Index length) const {
    if (!p.bfloat16) return length;
    for (Index i = 0; i < length; i += 2)
      UNROLL for (int v = 0; v < 2; v++)
        rows[i + v] = pair_of(rows[2 * i + v], i + 1 < length ? rows[2 * i + 2 + v] : Vec{});
    return ceil_div(length, 2);
  }

  // to[key] = `matrix` (keys x depth) times these rows of a view.
  void compare(const float *matrix, const View &view, Range rows, Vec *to) {
    each_vector(rows.size(), [&](Index i, Index lanes) {
      to_lanes(view.at(n, head, rows.begin + i), view.stride[2], lanes, depth, panel + i / LANES, 2);
    });
    const Index length = narrowed(panel, depth);
    multiply({matrix, tokens.data(), channels.data(), p.bfloat16}, panel, to, count, length, rows.size(), false);
  }

  // These rows of a view = the rows of `matrix` (keys x depth), mixed by `weights`, times each query's factor.
  void mix(const float *matrix, Vec *weights, const Vec *factors, const View &view, Range rows) {
    const Index length = narrowed(weights, count);
    multiply({matrix, channels.data(), tokens.data(), p.bfloat16}, weights, panel, depth, length, rows.size(), false);
    each_vector(rows.size(), [&](Index i, Index lanes) {
      each_in_planes(view.at(n, head, rows.begin + i), view.stride[2], lanes, depth,
                     [own = panel + i / LANES, factor = factors[i / LANES]](Index c) { return own[2 * c] * factor; });
    });
  }

  // The softmax is `shares` times `factors`.
  void weigh(Range rows, Vec (&factors)[2]) {
    compare(keys, p.queries, rows, shares);
    each_vector(rows.size(), [&, count = count, scale = p.scale](Index i, Index lanes) {
      Vec *own = shares + i / LANES, top = splat(-INFINITY), total{};
      for (Index k = 0; k < count; k++) own[2 * k] *= scale;
      for (const View *added : {&p.mask, &p.bias}) {
        if (!added->data) continue;
        const float *from = added->at(n % added->n(), head, rows.begin + i);
        if (!added->stride[2]) for (Index k = 0; k < count; k++) own[2 * k] += from[k];
        else
          each_vector(count, [&](Index first, Index some) {  // Longer runs would overlap.
            each_in_lanes(from + first, added->stride[2], lanes, some,
                          [=](Index k, Vec v) { own[2 * (first + k)] += v; });
          });
      }
      for (Index k = 0; k < count; k++) top = high(top, own[2 * k]);
      for (Index k = 0; k < count; k++) total += own[2 * k] = exponential(own[2 * k] - top);
      factors[i / LANES] = 1 / total;
    });
  }
};

void forward(const Problem &p) {
  const Index panels = ceil_div(p.out.w(), PANEL);
  run_shares(p.out.n() * p.out.h() * panels, [&](Range jobs) {
    Head head{p};
    for (Index job = jobs.begin; job < jobs.end; job++) {
      const Range rows = block_at(job % panels * PANEL, PANEL, p.out.w());
      Vec factors[2];
      head.choose(job / panels), head.weigh(rows, factors);
      head.mix(head.values, head.shares, factors, p.out, rows);
    }
  });
}

// `p.out` is the output's gradient, and `d` has the places for the others.
void backward(const Problem &p, const Problem &d) {
  const Index heads = p.out.h(), queries = p.out.w(), depth = p.out.c(), count = p.keys.w(), jobs = p.out.n() * heads;
  const Index parts = std::min(jobs, thread_count()), panels = ceil_div(queries, PANEL), wide = ceil_div(depth, PANEL);
  const Index per_part = p.bias.data ? heads * panels * count * 2 : 0;
  const std::vector<Index> by_key = steps(count, PANEL), by_query = steps(PANEL, 1);
  Scratch biases(parts * per_part + 1);  // each part's sum, as [head][panel][key][2]
  std::fill_n(+biases, parts * per_part, Vec{});
  run_parts(parts, [&](Index part) {
    Head head{p};
    // The sums are the keys' and the values', as [panel of channels][key][2].
    Scratch changes(2 * count), sums(2 * wide * count * 2);
    // sums += weights (keys x queries) times these rows of a view
    auto add = [&](const Vec *weights, const View &view, Range rows, Vec *to) {
      for (Index c = 0; c < depth; c += PANEL, to += 2 * count) {
        Vec given[2 * PANEL];
        for (Index i = 0; i < rows.size(); i++)
          each_vector(std::min(PANEL, depth - c), [&](Index j, Index lanes) INLINED {
            given[2 * i + j / LANES] = load(view.at(head.n, head.head, rows.begin + i) + c + j, lanes);
          });
        multiply({reinterpret_cast<const float *>(weights), by_key.data(), by_query.data()}, given, to, count,
                 rows.size(), depth - c, rows.begin > 0);
      }
    };
    const Range mine = share(jobs, part, parts);
    for (Index job = mine.begin; job < mine.end; job++) {
      head.choose(job);
      for (Index panel = 0; panel < panels; panel++) {
        const Range rows = block_at(panel * PANEL, PANEL, queries);
        Vec factors[2], *bias = biases + part * per_part + (head.head * panels + panel) * count * 2;
        head.weigh(rows, factors), head.compare(head.values, p.out, rows, changes);
        for (Index v = 0; v < vectors_for(rows.size()); v++) {
          Vec *own = head.shares + v, *change = changes + v, mean{};
          for (Index k = 0; k < 2 * count; k += 2) mean += (own[k] *= factors[v]) * change[k];
          for (Index k = 0; k < 2 * count; k += 2) change[k] = (change[k] - mean) * own[k];
          for (Index k = 0; per_part && k < 2 * count; k += 2) bias[k + v] += change[k];
          factors[v] = splat(p.scale);
        }
        head.mix(head.keys, changes, factors, d.queries, rows);
        add(changes, p.queries, rows, sums), add(head.shares, p.out, rows, sums + wide * count * 2);
      }
      for (Index k = 0; k < count; k++)
        each_vector(depth, [&](Index c, Index lanes) INLINED {
          const Vec *own = sums + (c / PANEL * count + k) * 2 + c / LANES % 2;
          store(d.keys.at(head.n, head.head, k) + c, *own * p.scale, lanes);
          store(d.values.at(head.n, head.head, k) + c, own[wide * count * 2], lanes);
        });
    }
  });
  d.bias.data[0] = 0;
  for (Index i = per_part; i < parts * per_part; i++) biases[i % per_part] += biases[i];
  for (Index head = 0; per_part && head < heads; head++)
    each_vector(queries, [&](Index i, Index lanes) {
      const Vec *own = biases + (head * panels + i / PANEL) * count * 2 + i / LANES % 2;
      to_planes(d.bias.data + (head * queries + i) * count, count, lanes, count, own, 2);
    });
}

struct Settings {
  float heads, scale;
};

// From tokens (n, tokens, width), a bias and a mask. One of a single value is absent.
Problem problem_of(Tensor out, const Tensor *given, Tensor mask, Settings settings) {
  const Index heads = settings.heads, depth = out.h / heads;
  auto by_head = [&](Tensor t) { return View{t.data, {t.n, heads, t.c, depth}, {t.c * t.h, depth, t.h, 1}}; };
  auto spread = [](Tensor t) {
    return View{t.size() > 1 ? t.data : nullptr, {t.n}, {t.c * t.area(), t.c > 1 ? t.area() : 0, t.h > 1 ? t.w : 0}};
  };
  return {by_head(out), by_head(given[0]), by_head(given[1]), by_head(given[2]),
          spread(mask), spread(given[3]),  settings.scale};
}

}  // namespace
}  // namespace attention

// The sources are the queries, the keys and the values, the skip is the mask, and the gate the bias. The one weight
// is the scale.
void run_attention(const Step &s) {
  attention::forward({s.out, s.sources[0], s.sources[1], s.sources[2], s.skip, s.gate, s.packed()[0], s.bfloat16 != 0});
}

// (queries, keys, values, bias, mask, settings) -> y
KERNEL(Attend, 7) {
  attention::forward(attention::problem_of(args[6], &args[0], args[4], record_of<attention::Settings>(args[5])));
}

// (the same, dy) -> the gradients of the first four. A bias is (1, heads, queries, keys).
KERNEL(AttendGrad, 11) {
  const auto settings = record_of<attention::Settings>(args[5]);
  if (args[3].size() > 1) expect_count("biases", args[3].size(), Index(settings.heads) * args[0].c * args[1].c);
  attention::Problem d = attention::problem_of(args[6], &args[7], args[4], settings);
  d.bias.data = args[10].data;
  attention::backward(attention::problem_of(args[6], &args[0], args[4], settings), d);
}
