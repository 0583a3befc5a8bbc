// Faster R-CNN's proposals and box sampling, on one box a lane. A box is x1, y1, x2, y2.
#include <cmath>
#include <numeric>

#include "host.h"

namespace {

struct Boxes {
  Vec x1{}, y1{}, x2{}, y2{};

  explicit Boxes(const float *one) : x1(splat(one[0])), y1(splat(one[1])), x2(splat(one[2])), y2(splat(one[3])) {}
  Boxes(const float *rows, Index count, Index step) {
    for (Index i = 0; i < count; i++, rows += step) x1[i] = rows[0], y1[i] = rows[1], x2[i] = rows[2], y2[i] = rows[3];
  }

  INLINE Vec area() const { return (x2 - x1) * (y2 - y1); }
  INLINE Vec shared(const Boxes &b) const {
    return high(low(x2, b.x2) - high(x1, b.x1), Vec{}) * high(low(y2, b.y2) - high(y1, b.y1), Vec{});
  }
  INLINE Vec iou(const Boxes &b, float epsilon) const { return shared(b) / (area() + b.area() - shared(b) + epsilon); }
};

std::vector<Boxes> in_lanes(const float *rows, Index count, Index step) {
  std::vector<Boxes> boxes;
  each_vector(count, [&](Index i, Index some) { boxes.emplace_back(rows + i * step, some, step); });
  return boxes;
}

// The places of the `count` largest values, in falling order. The first of equal ones wins.
std::vector<int32_t> largest(const std::vector<float> &values, Index count) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int32_t a, int32_t b) { return values[a] != values[b] ? values[a] > values[b] : a < b; });
  order.resize(count);
  return order;
}

struct Proposal {
  float box[4], score;
};

// Non-maximum suppression among boxes in falling order. Only one that survives is compared with those after it.
std::vector<Proposal> survivors(const std::vector<Proposal> &all, float overlap) {
  std::vector<Boxes> lanes = in_lanes(all[0].box, all.size(), 5);
  std::vector<Vec> alive(lanes.size(), splat(1));
  std::vector<Proposal> kept;
  for (size_t i = 0; i < all.size(); i++) {
    if (!alive[i / LANES][i % LANES]) continue;
    kept.push_back(all[i]);
    Boxes box(all[i].box);
    for (size_t v = i / LANES; v < lanes.size(); v++) alive[v] = box.iou(lanes[v], 0) > overlap ? Vec{} : alive[v];
  }
  return kept;
}

struct ProposeSettings {
  float count, overlap, most_growth;
};

// The anchors of one level of the pyramid, and how many of them enter the suppression.
struct AnchorLevel {
  float start, size, quota;
};

// The IoUs from which a box is positive, under which it is negative, and from which a true box's best match is
// positive anyway; and the share of a negative box that a crowd may cover.
struct SamplerSettings {
  float count, most_positives, positive, negative, best_match, crowded;
};

}  // namespace

// `Proposals` in nets/detection/rpn.py. The settings are ProposeSettings, and then each AnchorLevel.
// (logits, deltas, anchors, what each score loses to break ties, limits, the least side, settings)
// -> boxes, and 1 or 0 beside each
KERNEL(Propose, 8) {
  Tensor logits = args[0], deltas = args[1], anchors = args[2], tie_break = args[3], limits = args[4], out = args[7];
  const auto settings = head_and_records_of<ProposeSettings, AnchorLevel>(args[6]);
  const float least = args[5][0], overlap = settings.first.overlap, most_growth = settings.first.most_growth;
  const Index levels = settings.second.size();
  std::vector<std::vector<Proposal>> found(out.n * levels);
  run_each(found.size(), [&](Index job) {
    const AnchorLevel &level = settings.second[job % levels];
    const Index n = job / levels, start = level.start, size = level.size;
    const float *limit = &limits[4 * n % limits.size()];
    std::vector<float> scores(size);
    for (Index i = 0; i < size; i++)  // a NaN goes last
      scores[i] = std::fmax(logits[n * logits.c + start + i] - tie_break[start + i], -INFINITY);
    std::vector<Proposal> best;
    for (Index i : largest(scores, level.quota)) {
      const float *delta = deltas.plane(n, start + i), *anchor = anchors.plane(start + i, 0);
      Proposal &next = best.emplace_back(Proposal{{}, scores[i]});
      for (int axis : {0, 1}) {
        float unit = anchor[axis + 2] - anchor[axis];
        float centre = (anchor[axis] + anchor[axis + 2]) / 2 + delta[axis] * unit;
        float half = std::exp(std::min(delta[axis + 2], most_growth)) * unit / 2;
        next.box[axis] = std::clamp(centre - half, 0.f, limit[axis]);
        next.box[axis + 2] = std::clamp(centre + half, 0.f, limit[axis + 2]);
      }
    }
    found[job] = survivors(best, overlap);
  });
  std::fill_n(out.data, out.size(), 0.f);
  for (Index n = 0; n < out.n; n++) {
    std::vector<Proposal> all;
    for (Index level = 0; level < levels; level++)
      for (const Proposal &p : found[n * levels + level])
        if (!(std::min(p.box[2] - p.box[0], p.box[3] - p.box[1]) <= least)) all.push_back(p);
    std::stable_sort(all.begin(), all.end(), [](const Proposal &a, const Proposal &b) { return a.score > b.score; });
    for (Index slot = 0; slot < std::min<Index>(out.c, all.size()); slot++)
      *std::copy_n(all[slot].box, 4, out.plane(n, slot)) = 1;
  }
}

// `BoxSampler` in losses/detection.py.
// (candidates, a random number for each, true boxes, crowds, SamplerSettings)
// -> (drawn, matches, filled, positive) as one tensor
KERNEL(SampleBoxes, 6) {
  constexpr float EPSILON = 1e-10;
  Tensor candidates = args[0], draws = args[1], truth = args[2], crowds = args[3], out = args[5];
  const SamplerSettings settings = record_of<SamplerSettings>(args[4]);
  const float positive = settings.positive, negative = settings.negative, crowded = settings.crowded;
  const Index total = candidates.c, most_positives = std::min<Index>(settings.most_positives, total);
  run_each(candidates.n, [&](Index n) {
    std::vector<Boxes> lanes = in_lanes(candidates.plane(n, 0), total, 4);
    std::vector<Vec> best(lanes.size(), splat(-1)), matches(lanes.size()), ious(lanes.size());
    std::vector<Vec> is_best_match(lanes.size());
    for (Index g = 0; g < truth.c; g++) {
      Boxes box(truth.plane(n, g));
      Vec top{};
      for (size_t v = 0; v < lanes.size(); v++) {
        Vec iou = ious[v] = lanes[v].iou(box, EPSILON);
        matches[v] = iou > best[v] ? splat(g) : matches[v];
        best[v] = high(best[v], iou), top = high(top, iou);
      }
      float threshold = settings.best_match;
      for (Index i = 0; i < LANES; i++) threshold = std::max(threshold, top[i]);
      for (size_t v = 0; v < lanes.size(); v++) is_best_match[v] = ious[v] >= threshold ? splat(1) : is_best_match[v];
    }
    std::vector<float> positives(total), priority(total);
    each_vector(total, [&](Index i, Index count) {
      const Boxes &own = lanes[i / LANES];
      Vec covered{}, draw = load(draws.plane(n, i), count), iou = best[i / LANES];
      for (Index c = 0; c < crowds.c; c++) covered = high(covered, own.shared(Boxes(crowds.plane(n, c))));
      auto is_positive = iou >= positive || is_best_match[i / LANES] > 0;
      auto is_negative = iou < negative && covered / (own.area() + EPSILON) <= crowded && !is_positive;
      store(&positives[i], is_positive && draw > 0 ? draw : Vec{}, count);
      store(&priority[i], is_negative && draw > 0 ? draw : Vec{}, count);
    });
    float threshold = std::max(positives[largest(positives, most_positives).back()], 1e-9f);
    for (Index i = 0; i < total; i++) priority[i] += 2 * (positives[i] >= threshold);
    Index slot = 0;
    for (int32_t i : largest(priority, out.h)) {
      float fields[] = {float(i), matches[i / LANES][i % LANES], float(priority[i] > 0), float(priority[i] > 1)};
      for (Index field = 0; field < 4; field++) out.plane(field, n)[slot] = fields[field];
      slot++;
    }
  });
}
