// Many layers as one operator. MindSpore's compiler takes tens of milliseconds for each operator, and out of
// training a thread can take a few images through all the layers while they are in its cache.
// Value 0 is the chain's input, and value i + 1 the output of stage i.
#include <memory>
#include <stdexcept>

#include "stage.h"

namespace {

constexpr Index GROUP_FLOATS = 1 << 16;  // out of training, the most that a group of images should fill a value with

using Buffer = std::unique_ptr<Scratch>;
Buffer buffer_for(Index floats) { return std::make_unique<Scratch>(ceil_div(floats, LANES)); }

// The inputs that all three kernels begin with: (x, table, weights..., running statistics...). Either tuple holds
// one dummy where it would be empty. The table ends in two flags.
struct Chain {
  Tensor x;
  std::vector<Stage> stages;
  std::vector<size_t> last_reader;  // the stage, for each value
  const Tensor *rest;  // the kernel's further arguments
  bool keeps;          // the forward pass leaves what the backward pass needs
  bool leads;          // the gradient stops at the first product's output

  explicit Chain(const Tensors &args) : x(args[0]) {
    const Tensor &table = args[1], *weights = &args[2], *state = weights;
    keeps = table[table.size() - 2], leads = table[table.size() - 1];
    std::vector<Row> rows = rows_of(table.data, table.size() - 2);
    for (const Row &row : rows) Weights(row, state);
    const Tensor *first = rest = std::max(state, weights + 1);
    for (const Row &row : rows) stages.emplace_back(row, weights, rest);
    rest = std::max(rest, first + 1);
    last_reader.resize(stages.size() + 1);
    for (size_t i = 0; i < stages.size(); i++)
      for (Index value : {stages[i].row.source, stages[i].row.skip})
        if (value >= 0) last_reader[value] = i;
  }

  // Without keeping anything: a value's memory is reused after its last reader.
  void predict(Range images, Tensor y) const {
    auto part = [&](Tensor t) {
      Index rows = t.n / x.n;  // a dense layer has several for each image
      return Tensor{t.data ? t.plane(images.begin * rows, 0) : nullptr, images.size() * rows, t.c, t.h, t.w};
    };
    std::vector<Buffer> buffers(stages.size() + 1);
    Tensors values{part(x)};
    for (size_t i = 0; i < stages.size(); i++) {
      const Stage &stage = stages[i];
      Tensor out = part(stage.shaped(i + 1 == stages.size() ? y.data : nullptr));
      if (!out.data) out.data = (buffers[i + 1] = buffer_for(out.size()))->floats();
      stage.run_folded({values[stage.row.source]}, stage.row.skip < 0 ? Tensor{} : values[stage.row.skip], out);
      values.push_back(out);
      for (size_t value = 0; value <= i; value++)
        if (last_reader[value] == i) buffers[value].reset();
    }
  }

  // In groups of images, one a thread, where the batch has enough. A group must be worth reading the weights for.
  void predict(Tensor y) const {
    Index largest = 1, heaviest = 0;
    for (const Stage &stage : stages)
      largest = std::max(largest, stage.size() / x.n), heaviest = std::max(heaviest, stage.w.size());
    Index groups = x.n / ceil_div(std::max(GROUP_FLOATS, heaviest), largest);
    if (groups < 4 * thread_count()) predict({0, x.n}, y);
    else run_parts(groups, [&](Index group) { predict(share(x.n, group, groups), y); });
  }
};

// Where a training pass keeps its values, products and statistics. `Chain.kept` in stages.py counts the same.
// A derived value has memory only while it is in use.
struct Kept {
  const Chain &chain;
  Tensors values, products;
  std::vector<float *> used;
  std::vector<Buffer> buffers{chain.stages.size() + 1};
  Index size = 0;

  Kept(const Chain &chain, float *memory, float *y) : chain(chain), values{chain.x} {
    auto take = [&](Index floats) {
      Index start = std::exchange(size, size + ceil_div(floats, 16) * 16);
      return memory ? memory + start : nullptr;
    };
    for (const Stage &stage : chain.stages) {
      bool last = &stage == &chain.stages.back();
      values.push_back(stage.shaped(last ? y : stage.is_derived() ? nullptr : take(stage.size())));
      products.push_back(stage.shaped(stage.row.product && !stage.is_plain() ? take(stage.size()) : nullptr));
      used.push_back(stage.row.norm ? take(2 * stage.row.c) : nullptr);
    }
  }

  Tensor value(Index number) {
    if (number < 0) return {};
    if (!values[number].data) chain.stages[number - 1].run_again(product(number - 1), used[number - 1], place(number));
    return values[number];
  }

  // Whether stage i can do without the value that it reads, given the product behind it.
  bool can_derive(Index i) const {
    const Stage &stage = chain.stages[i];
    return !values[stage.row.source].data && stage.takes_pending(values[stage.row.source]);
  }

  Input input(Index i) {
    Index number = chain.stages[i].row.source;
    if (!can_derive(i)) return {value(number)};
    return chain.stages[number - 1].pending(product(number - 1), used[number - 1]);
  }

  // What stage i's norm and activation work on, or their output if that will do.
  Tensor product(Index i) {
    const Stage &stage = chain.stages[i];
    return products[i].data ? products[i] : stage.shaped(value(stage.is_plain() ? i + 1 : stage.row.source).data);
  }

  void drop(Index number) {
    if (buffers[number]) buffers[number].reset(), values[number].data = nullptr;
  }

  void fill() {
    for (size_t i = 0; i < chain.stages.size(); i++) {
      const Stage &stage = chain.stages[i];
      bool deferred = i + 1 < chain.stages.size() && chain.stages[i + 1].row.source == i + 1 && can_derive(i + 1);
      Tensor y = deferred ? values[i + 1] : place(i + 1);
      stage.run_kept(input(i), value(stage.row.skip), product(i), used[i], y);
      for (size_t number = 0; number <= i; number++)
        if (chain.last_reader[number] <= i && !(deferred && number == stage.row.source)) drop(number);
    }
  }

 private:
  Tensor place(Index number) {
    if (!values[number].data) values[number].data = (buffers[number] = buffer_for(values[number].size()))->floats();
    return values[number];
  }
};

// A value's gradient so far. One that the caller owns has no buffer.
struct Gradient {
  float *data = nullptr;
  Buffer buffer;

  static Gradient at(float *given, Index floats) {
    Buffer buffer = given ? nullptr : buffer_for(floats);
    return {given ? given : buffer->floats(), std::move(buffer)};
  }

  void add(Gradient more, Index floats) {
    if (data)
      run_shares(floats, [to = more.data, from = data](Range mine) {
        each_vector(mine.size(), [=, start = mine.begin](Index i, Index count) {
          store(to + start + i, load(to + start + i, count) + load(from + start + i, count), count);
        });
      });
    *this = std::move(more);
  }
};

// `result` is the gradient of x, or of the first product's output if the chain leads. `grads` may be null.
void differentiate(const Chain &chain, Kept kept, float *dy, float *result, const Tensor *grads) {
  std::vector<Weights> weights;
  for (const Stage &stage : chain.stages) weights.push_back(grads ? Weights(stage.row, grads) : Weights());
  std::vector<Gradient> gradients(kept.values.size());
  gradients.back().data = dy;
  for (Index i = chain.stages.size() - 1; i >= 0; i--) {
    const Stage &stage = chain.stages[i];
    const Weights &mine = weights[i];
    Index source = stage.row.source, size = stage.size();
    bool ends = i == 0 && (chain.leads || !stage.row.product);
    Gradient dz = std::move(gradients[i + 1]);
    kept.drop(i + 1);
    if (ends || !stage.is_bare()) {
      float *given = dz.data;
      bool in_place = dz.buffer && !ends && norm::can_overwrite(stage.shaped(given));
      Gradient inner = in_place ? std::move(dz) : Gradient::at(ends ? result : nullptr, size), dskip;
      if (stage.row.skip >= 0) dskip = Gradient::at(nullptr, size);
      Tensor skip = stage.is_plain() ? Tensor{} : kept.value(stage.row.skip);
      stage.run_back(kept.product(i), skip, kept.used[i], given, inner.data, dskip.data, mine);
      if (dskip.data) gradients[stage.row.skip].add(std::move(dskip), size);
      dz = std::move(inner);
    } else if (mine.bias.data) {
      norm::sum_channels(stage.shaped(dz.data), mine.bias.data);
    }
    Tensor x = kept.values[source];
    if (mine.w.data) stage.write_w(kept.input(i), stage.shaped(dz.data), mine.w);
    if (!stage.row.product) {
      gradients[source].add(std::move(dz), size);
    } else if (!ends) {
      Gradient dx = Gradient::at(i == 0 ? result : nullptr, x.size());
      x.data = dx.data;
      stage.write_x(x, stage.shaped(dz.data), {gradients[source].data});
      gradients[source] = std::move(dx);
    }
  }
}

// The chain's inputs are followed by (y, what was kept, dy). A chain that kept nothing runs again.
void differentiate(const Tensors &args, bool with_weights) {
  Chain chain(args);
  const Tensor *rest = chain.rest;
  float *y = rest[0].data, *memory = rest[1].data;
  Buffer again;
  if (!chain.keeps) {
    Index size = Kept(chain, nullptr, nullptr).size;
    memory = (again = buffer_for(size + rest[0].size()))->floats(), y = memory + size;
    Kept(chain, memory, y).fill();
  }
  differentiate(chain, Kept(chain, memory, y), rest[2].data, rest[3].data, with_weights ? rest + 4 : nullptr);
}

}  // namespace

// (the chain's inputs) -> y, what is kept. The running statistics of live norms change in place.
KERNEL(RunChain) {
  Chain chain(args);
  if (!chain.keeps) return chain.predict(chain.rest[0]);
  Kept kept(chain, chain.rest[1].data, chain.rest[0].data);
  if (kept.size > chain.rest[1].size()) throw std::invalid_argument("shapes disagree");
  kept.fill();
}

// (the chain's inputs, y, what was kept, dy) -> dx, and for the first of the two the weights' gradients
KERNEL(ChainGrad) { differentiate(args, true); }
KERNEL(ChainInputGrad) { differentiate(args, false); }
