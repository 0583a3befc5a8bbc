// `DistillationBlock` in nets/restoration/imdn.py. Its layers read and write parts of tensors where they lie.
#include "stage.h"

struct DistilSettings {
  float kept, least_variance;  // the channels that each layer sets aside, and what is added to a variance
};

// (x, the layers' weights..., settings) -> y. The layers are the four that refine, the two of the attention if there
// is one, and the one that merges. The settings are DistilSettings, and then each layer's StageSettings.
KERNEL(Distil, VARIES) {
  const Tensor x = args[0], y = args.back();
  const auto [settings, rows] = head_and_records_of<DistilSettings, StageSettings>(args.end()[-2]);
  const std::vector<Stage> layers = layers_of(rows, args, 1);
  const Index kept = settings.kept, area = x.area();
  const float least_variance = settings.least_variance;
  auto channels = [&](float *data, Index count) { return Tensor{data, 1, count, x.h, x.w}; };
  auto scratch_for = [&](Index i) { return Scratch(ceil_div(std::max(4 * kept, layers[i].w.n) * area, LANES)); };
  Scratch outputs[] = {scratch_for(0), scratch_for(1), scratch_for(2)};
  Tensor joined = channels(outputs[0].floats(), 4 * kept);
  for (Index n = 0; n < x.n; n++) {
    Tensor image = channels(x.plane(n, 0), x.c), rest = image;
    for (Index i = 0; i < 3; i++) {
      Tensor out = channels(outputs[i].floats(), layers[i].w.n);
      layers[i].run_folded({rest}, {}, out);
      if (i > 0) run_each(kept, [&](Index c) { copy(out.plane(0, c), area, joined.plane(0, i * kept + c)); });
      rest = channels(out.plane(0, kept), out.c - kept);
    }
    layers[3].run_folded({rest}, {}, channels(joined.plane(0, 3 * kept), kept));
    Stage merge = layers.back();
    std::vector<float> weights(merge.w.data, merge.w.data + merge.w.size());
    merge.w.data = weights.data();
    if (layers.size() > 5) {
      std::vector<float> gates(joined.c), hidden(layers[4].w.n);
      Tensor wide{gates.data(), 1, joined.c, 1, 1}, narrow{hidden.data(), 1, layers[4].w.n, 1, 1};
      run_each(joined.c, [&](Index c) { gates[c] = norm::contrast(joined, c, least_variance); });
      layers[4].run_folded({wide}, {}, narrow);
      layers[5].run_folded({narrow}, {}, wide);
      for (float &gate : gates) gate = 1 / (1 + std::exp(-gate));
      for (size_t i = 0; i < weights.size(); i++) weights[i] *= gates[i / merge.w.area() % joined.c];
    }
    merge.run_folded({joined}, image, channels(y.plane(n, 0), y.c));
  }
}
