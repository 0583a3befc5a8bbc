// A chain is many layers as one operator. MindSpore's compiler takes tens of milliseconds for each operator, and out
// of training a thread can take a few images through all the layers while they are in its cache.
//
// Python hands over a table of stages (stages.py). Value 0 is the chain's input x, value i + 1 is the output of
// stage i, and the last value is y. A stage reads earlier values, and any of its four parts may be absent:
//
//   value[source] --> product --z--> norm --> + --> activation --> value[i + 1]
//                                             ^
//   value[skip] ------------------------------'
//
// So a residual block, relu(norm(conv(relu(norm(conv(x))))) + x), is two stages:
//
//   x --+--> [0: conv, norm, relu] --> value 1 --> [1: conv, norm, +, relu] --> y
//       '----------------------- skip -----------------------------^
//
// In place of those parts, a stage can be one `Unary` kernel, such as LayerNorm. Its output is saved.
//
// Prediction (`Chain::predict`) saves nothing. Each product applies the rest of its stage as it stores its sums.
// A value lives in a scratch buffer until its last reader has run.
//
// Training (`Saved::fill`) has a second output, `saved`, which MindSpore hands back to the backward pass:
//
//   the stage                      its z       its output                            its norm's mean and variance
//   `needs_only_output`            -           saved                                 -
//   another one, with a skip       saved       saved                                 saved
//   `is_recomputed`: the rest      saved       scratch; recomputed from z            saved
//
//   saved, for the block above:  [ z 0 | mean, variance 0 | z 1 | mean, variance 1 ]
//
// y is never in `saved`, and a stage without a product has its source for z. Where the next stage's convolution can
// apply a norm and an activation as it reads (`Pending`), a recomputed value is not written at all.
//
// The backward pass (`differentiate`) takes the stages from last to first, and sums the gradients of a value that has
// several readers. Each gradient lives in a scratch buffer until its own stage has run:
//
//   d value[i + 1] --> activation, +, norm --dz--+--> write_x --> added to d value[source]
//                       |    (`run_backward`)    '--> write_w --> d w
//                       |--> added to d value[skip]
//                       '--> d bias, d gamma, d beta, d slopes
//
// A chain that saved nothing first runs forward again, into scratch. One that `defers_input_grad` stops at the dz of
// stage 0, and leaves dx to the kernel ConvolveGrad, which a compiled graph drops unless somebody wants dx.
#include <memory>
#include <tuple>

#include "stage.h"

namespace {

constexpr Index GROUP_FLOATS = 1 << 16;  // out of training, the most that a group of images should fill a value with

using Buffer = std::unique_ptr<Scratch>;
Buffer buffer_for(Index floats) { return std::make_unique<Scratch>(ceil_div(floats, LANES)); }

// The inputs that all three kernels begin with: (x, table, weights..., state...). The state is running statistics
// and unary kernels' settings. Either tuple holds one dummy where it would be empty. The table holds ChainSettings,
// and then each stage's StageSettings.
struct Chain {
  Tensor x;
  ChainSettings settings;
  std::vector<Stage> stages;
  std::vector<size_t> last_reader;  // the stage, for each value
  const Tensor *rest;               // the kernel's further arguments

  // The kernel has `further` arguments, and then, if `with_grads`, one for each weight.
  Chain(const Tensors &args, Index further, bool with_grads) : x(args[0]) {
    std::vector<StageSettings> rows;
    std::tie(settings, rows) = head_and_records_of<ChainSettings, StageSettings>(args[1]);
    Index states = 0;
    for (const StageSettings &row : rows) states += 2 * bool(row.norm) + bool(row.unary);
    Index weight_count = std::max<Index>(Weights::count(rows), 1), state_count = std::max<Index>(states, 1);
    expect_count("tensors", args.size(), 2 + weight_count + state_count + further + (with_grads ? weight_count : 0));
    const Tensor *weights = &args[2], *state = weights + weight_count;
    rest = state + state_count;
    for (const StageSettings &row : rows) stages.emplace_back(row, weights, state);
    last_reader.resize(stages.size() + 1);
    for (size_t i = 0; i < stages.size(); i++)
      for (Index value : {stages[i].row.source, stages[i].row.skip})
        if (value >= 0) last_reader[value] = i;
  }

  // Takes some images through all stages.
  void predict(Range images, Tensor y) const {
    auto part = [&](Tensor t) {
      Index rows = t.n / x.n;  // a dense layer has several for each image
      return t.images({images.begin * rows, images.end * rows});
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

  // Takes all images through: in groups, one a thread, if there are enough that are worth reading the weights for.
  void predict(Tensor y) const {
    Index largest = 1, heaviest = 0;
    for (const Stage &stage : stages)
      largest = std::max(largest, stage.size() / x.n), heaviest = std::max(heaviest, stage.w.size());
    Index groups = x.n / ceil_div(std::max(GROUP_FLOATS, heaviest), largest);
    if (groups < 4 * thread_count()) predict({0, x.n}, y);
    else run_parts(groups, [&](Index group) { predict(share(x.n, group, groups), y); });
  }
};

// Where a training pass has its values, products and statistics. `Chain.saved_size` in stages.py counts the same.
// A recomputed value has memory only while it is in use.
struct Saved {
  const Chain &chain;
  Tensors values, products;
  std::vector<float *> moments;
  std::vector<Buffer> buffers{chain.stages.size() + 1};
  Index size = 0;

  Saved(const Chain &chain, float *memory, float *y) : chain(chain), values{chain.x} {
    auto take = [&](Index floats) {
      Index start = std::exchange(size, size + ceil_div(floats, SAVED_ALIGNMENT) * SAVED_ALIGNMENT);
      return memory ? memory + start : nullptr;
    };
    for (const Stage &stage : chain.stages) {
      bool last = &stage == &chain.stages.back();
      values.push_back(stage.shaped(last ? y : stage.is_recomputed() ? nullptr : take(stage.size())));
      bool saves_product = stage.row.product && !stage.needs_only_output();
      products.push_back(stage.shaped(saves_product ? take(stage.size()) : nullptr));
      moments.push_back(stage.row.norm ? take(2 * stage.row.c) : nullptr);
    }
  }

  // MindSpore's tensors do not start on a cache line. So the first float tells how far on the contents do.
  static float *aligned(float *memory) {
    memory[0] = SAVED_ALIGNMENT - reinterpret_cast<uintptr_t>(memory) / sizeof(float) % SAVED_ALIGNMENT;
    return contents(memory);
  }
  static float *contents(float *memory) { return memory + Index(memory[0]); }

  Tensor value(Index number) {
    if (number < 0) return {};
    if (!values[number].data)
      chain.stages[number - 1].recompute(product(number - 1), moments[number - 1], place(number));
    return values[number];
  }

  // Whether stage i can read the product behind its source, and apply the norm and the activation itself.
  bool can_fuse_source(Index i) const {
    const Stage &stage = chain.stages[i];
    return !values[stage.row.source].data && stage.takes_pending(values[stage.row.source]);
  }

  Input input(Index i) {
    Index number = chain.stages[i].row.source;
    if (!can_fuse_source(i)) return {value(number)};
    return chain.stages[number - 1].pending(product(number - 1), moments[number - 1]);
  }

  // What stage i's norm and activation work on, or their output if that will do.
  Tensor product(Index i) {
    const Stage &stage = chain.stages[i];
    if (products[i].data) return products[i];
    return stage.shaped(value(stage.needs_only_output() ? i + 1 : stage.row.source).data);
  }

  void drop(Index number) {
    if (buffers[number]) buffers[number].reset(), values[number].data = nullptr;
  }

  void fill() {
    for (size_t i = 0; i < chain.stages.size(); i++) {
      const Stage &stage = chain.stages[i];
      bool fused = i + 1 < chain.stages.size() && chain.stages[i + 1].row.source == i + 1 && can_fuse_source(i + 1);
      Tensor y = fused ? values[i + 1] : place(i + 1);
      stage.run_saving(input(i), value(stage.row.skip), product(i), moments[i], y);
      for (size_t number = 0; number <= i; number++)
        if (chain.last_reader[number] <= i && !(fused && number == stage.row.source)) drop(number);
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

// `result` is the gradient of x, or stage 0's dz if the chain defers that. `grads` may be null.
void differentiate(const Chain &chain, Saved saved, float *dy, float *result, const Tensor *grads) {
  std::vector<Weights> weights;
  for (const Stage &stage : chain.stages) weights.push_back(grads ? Weights(stage.row, grads) : Weights());
  std::vector<Gradient> gradients(saved.values.size());
  gradients.back().data = dy;
  for (Index i = chain.stages.size() - 1; i >= 0; i--) {
    const Stage &stage = chain.stages[i];
    const Weights &mine = weights[i];
    Index source = stage.row.source, size = stage.size();
    bool ends = i == 0 && (chain.settings.defers_input_grad || !stage.row.product);
    Gradient dz = std::move(gradients[i + 1]);
    saved.drop(i + 1);
    if (stage.row.unary) {
      Tensor x = saved.value(source);
      Gradient dx = Gradient::at(i == 0 ? result : nullptr, x.size());
      stage.differentiate_unary(x, stage.shaped(dz.data), dx.data, mine.of_unary);
      gradients[source].add(std::move(dx), x.size());
      continue;
    }
    if (ends || !stage.is_product_alone()) {
      float *given = dz.data;
      bool in_place = dz.buffer && !ends && norm::can_overwrite(stage.shaped(given));
      Gradient inner = in_place ? std::move(dz) : Gradient::at(ends ? result : nullptr, size), dskip;
      if (stage.row.skip >= 0) dskip = Gradient::at(nullptr, size);
      Tensor skip = stage.needs_only_output() ? Tensor{} : saved.value(stage.row.skip);
      stage.run_backward(saved.product(i), skip, saved.moments[i], given, inner.data, dskip.data, mine);
      if (dskip.data) gradients[stage.row.skip].add(std::move(dskip), size);
      dz = std::move(inner);
    } else if (mine.bias.data) {
      norm::sum_channels(stage.shaped(dz.data), mine.bias.data);
    }
    Tensor x = saved.values[source];
    if (mine.w.data) stage.write_w(saved.input(i), stage.shaped(dz.data), mine.w);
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

// The chain's inputs are followed by (y, saved, dy). Then come the outputs.
void differentiate(const Tensors &args, bool with_weights) {
  Chain chain(args, 4, with_weights);
  const Tensor *rest = chain.rest;
  float *y = rest[0].data, *memory = chain.settings.saves ? Saved::contents(rest[1].data) : nullptr;
  Buffer again;
  if (!chain.settings.saves) {
    Index size = Saved(chain, nullptr, nullptr).size;
    memory = (again = buffer_for(size + rest[0].size()))->floats(), y = memory + size;
    Saved(chain, memory, y).fill();
  }
  differentiate(chain, Saved(chain, memory, y), rest[2].data, rest[3].data, with_weights ? rest + 4 : nullptr);
}

}  // namespace

// (the chain's inputs) -> y, saved. The running statistics of live norms change in place.
KERNEL(RunChain, VARIES) {
  Chain chain(args, 2, false);
  if (!chain.settings.saves) return chain.predict(chain.rest[0]);
  Saved saved(chain, Saved::aligned(chain.rest[1].data), chain.rest[0].data);
  expect_count("saved floats", chain.rest[1].size(), saved.size + SAVED_ALIGNMENT);
  saved.fill();
}

// (the chain's inputs, y, saved, dy) -> dx, and for the first of the two the weights' gradients
KERNEL(ChainGrad, VARIES) { differentiate(args, true); }
KERNEL(ChainInputGrad, VARIES) { differentiate(args, false); }
