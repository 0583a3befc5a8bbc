#pragma once
#include "simd.h"

// The normal distribution's share below x, and its density there.
// The error function is Abramowitz and Stegun's 7.1.26, good to 1.5e-7.
INLINE std::pair<Vec, Vec> normal_distribution(Vec x) {
  Vec bell = exponential(-0.5f * x * x), t = 1 / (1 + 0.2316419f * high(x, -x));
  Vec series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  Vec tail = 0.5f * series * bell;
  return {x > 0 ? 1 - tail : tail, 0.39894228f * bell};
}
