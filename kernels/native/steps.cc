// Runs a routine of steps: see kernels/planned/routine.py.
#include "steps.h"

#include <atomic>

namespace {

enum { ABSOLUTE, WORKSPACE };  // a view's first two bases. The others are the routine's inputs and outputs.

struct Routine {
  const StepRecord *steps;
  Index step_count;
  const ViewRecord *views;
  Index view_count;
  float *const *bases;

  // On `samples` of the batch, or on all if that is null.
  void run(float *workspace, const Range *samples) const {
    std::vector<View> placed(view_count);
    for (Index i = 0; i < view_count; i++) {
      const ViewRecord &given = views[i];
      View &view = placed[i];
      std::copy_n(given.size, VIEW_AXES, view.size), std::copy_n(given.stride, VIEW_AXES, view.stride);
      if (given.base == ABSOLUTE) view.data = reinterpret_cast<float *>(given.offset);
      else view.data = (given.base == WORKSPACE ? workspace : bases[given.base]) + given.offset;
      if (samples) view.size[0] = samples->size();
      if (samples && given.base != WORKSPACE) view.data += samples->begin * view.stride[0];
    }
    constexpr void (*BY_KIND[])(const Step &){run_product, run_winograd,   run_depthwise, run_max_pool, run_resize,
                                              run_map,     run_layer_norm, run_moments,   run_attention};
    static_assert(std::size(BY_KIND) == Kind::COUNT);
    for (Index i = 0; i < step_count; i++) {
      const View *own = &placed[steps[i].first_view];
      BY_KIND[steps[i].kind]({steps[i], own[0], own[1], own[2], own + 3});
    }
  }
};

}  // namespace

// With `group` above 0, each of `workers` takes that many of the `samples` at a time through all the steps, in
// `floats` of the workspace. Otherwise the threads share each step. Returns 1 if memory ran out.
extern "C" int run_steps(const StepRecord *steps, Index step_count, const ViewRecord *views, Index view_count,
                         float *const *bases, Index floats, Index samples, Index group, Index workers) try {
  std::lock_guard lock(launch_mutex);
  Routine routine{steps, step_count, views, view_count, bases};
  std::atomic<Index> next = 0;
  if (!group) routine.run(bases[WORKSPACE], nullptr);
  else run_parts(workers, [&](Index worker) {
    for (Index first; (first = next.fetch_add(group)) < samples;) {
      Range mine = block_at(first, group, samples);
      routine.run(bases[WORKSPACE] + worker * floats, &mine);
    }
  });
  return 0;
} catch (const std::bad_alloc &) {
  return 1;
}

extern "C" Index vector_lanes() { return LANES; }

// A checksum of `count` arrays of words, each an address and a length. It tells whether weights have changed.
extern "C" uint64_t checksum(const Index (*arrays)[2], Index count) {
  std::lock_guard lock(launch_mutex);
  std::atomic<uint64_t> total = 0;
  run_each(count, [&](Index i) {
    auto mixed = [](Words state, Words more)
                     INLINED { return state = (state ^ more) * 0x9E3779B1u, state ^ state >> 15; };
    const float *words = reinterpret_cast<const float *>(arrays[i][0]);
    Words states[4] = {};  // Each takes a quarter: one stream would leave the memory half idle.
    const Index length = arrays[i][1], quarter = length / (4 * LANES) * LANES;
    for (Index at = 0; at < quarter; at += LANES)
      UNROLL for (int v = 0; v < 4; v++) {
        __builtin_prefetch(words + v * quarter + at + 256);
        states[v] = mixed(states[v], Words(load(words + v * quarter + at)));
      }
    for (Index at = 4 * quarter; at < length; at += LANES)
      states[0] = mixed(states[0], Words(load(words + at, std::min(LANES, length - at))));
    uint64_t sum = i;
    for (const Words &state : states)
      for (Index lane = 0; lane < LANES; lane++) sum = (sum ^ state[lane]) * 0x9E3779B97F4A7C15u, sum ^= sum >> 29;
    total += sum;
  });
  return total;
}
