// Comparisons among boxes, on one box a lane. A box is x1, y1, x2, y2.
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

}  // namespace

// Non-maximum suppression. Only a box that survives is compared with those after it.
// (rows of a box and a score that falls, the IoU above which a box goes) -> 1 for each survivor
KERNEL(Suppress) {
  Tensor rows = args[0];
  std::vector<Boxes> boxes = in_lanes(rows.data, rows.n, 5);
  std::vector<Vec> alive(boxes.size(), splat(1));
  for (Index i = 0; i < rows.n; i++) {
    if (!(args[2][i] = alive[i / LANES][i % LANES])) continue;
    Boxes box(&rows[5 * i]);
    for (size_t v = i / LANES; v < boxes.size(); v++) alive[v] = box.iou(boxes[v], 0) > args[1][0] ? Vec{} : alive[v];
  }
}

// `BoxSampler` in losses/detection.py.
// (candidates, their luck, true boxes, crowds, settings) -> (drawn, matches, filled, positive) as one tensor
KERNEL(SampleBoxes) {
  constexpr float EPSILON = 1e-10;
  Tensor candidates = args[0], luck = args[1], truth = args[2], crowds = args[3], settings = args[4], out = args[5];
  const float positive = settings[2], negative = settings[3], rescue = settings[4], crowded = settings[5];
  const Index total = candidates.c, most_positives = std::min<Index>(settings[1], total);
  run_each(candidates.n, [&](Index n) {
    std::vector<Boxes> lanes = in_lanes(candidates.plane(n, 0), total, 4);
    std::vector<Vec> best(lanes.size(), splat(-1)), matches(lanes.size()), rescued(lanes.size()), ious(lanes.size());
    for (Index g = 0; g < truth.c; g++) {
      Boxes box(truth.plane(n, g));
      Vec top{};
      for (size_t v = 0; v < lanes.size(); v++) {
        Vec iou = ious[v] = lanes[v].iou(box, EPSILON);
        matches[v] = iou > best[v] ? splat(g) : matches[v];
        best[v] = high(best[v], iou), top = high(top, iou);
      }
      float bar = rescue;
      for (Index i = 0; i < LANES; i++) bar = std::max(bar, top[i]);
      for (size_t v = 0; v < lanes.size(); v++) rescued[v] = ious[v] >= bar ? splat(1) : rescued[v];
    }
    std::vector<float> positives(total), priority(total);
    each_vector(total, [&](Index i, Index count) {
      const Boxes &own = lanes[i / LANES];
      Vec covered{}, draw = load(luck.plane(n, i), count), iou = best[i / LANES];
      for (Index c = 0; c < crowds.c; c++) covered = high(covered, own.shared(Boxes(crowds.plane(n, c))));
      auto is_positive = iou >= positive || rescued[i / LANES] > 0;
      auto is_negative = iou < negative && covered / (own.area() + EPSILON) <= crowded && !is_positive;
      store(&positives[i], is_positive && draw > 0 ? draw : Vec{}, count);
      store(&priority[i], is_negative && draw > 0 ? draw : Vec{}, count);
    });
    float bar = std::max(positives[largest(positives, most_positives).back()], 1e-9f);
    for (Index i = 0; i < total; i++) priority[i] += 2 * (positives[i] >= bar);
    Index slot = 0;
    for (int32_t i : largest(priority, out.h)) {
      float fields[] = {float(i), matches[i / LANES][i % LANES], float(priority[i] > 0), float(priority[i] > 1)};
      for (Index field = 0; field < 4; field++) out.plane(field, n)[slot] = fields[field];
      slot++;
    }
  });
}
