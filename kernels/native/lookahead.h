// Memory that will soon be used. Fetched a few lines at a time between products, it arrives while they run.
#pragma once
#include <vector>

#include "simd.h"

constexpr Index CACHED_FLOATS = 256 << 10;  // what L2 holds

class Lookahead {
 public:
  // `count` runs of `floats`, which start `stride` apart.
  void add(const float *start, Index floats, Index count = 1, Index stride = 0) {
    if (runs_.empty()) runs_.reserve(32);
    runs_.push_back({start, ceil_div(floats, LINE), count, stride});
    lines_ += runs_.back().lines * count;
  }
  Index lines() const { return lines_; }

  INLINE void fetch(Index lines) {
    while (lines > 0 && next_ < runs_.size()) {
      Run &run = runs_[next_];
      const Index end = std::min(run.lines, line_ + lines);
      for (Index i = line_; i < end; i++) __builtin_prefetch(run.start + i * LINE, 0, 2);
      lines -= end - line_, line_ = end;
      if (line_ < run.lines) return;
      line_ = 0, run.start += run.stride, next_ += --run.count == 0;
    }
  }

 private:
  static constexpr Index LINE = 16;  // floats
  struct Run {
    const float *start;
    Index lines, count, stride;
  };
  std::vector<Run> runs_;
  size_t next_ = 0;
  Index line_ = 0, lines_ = 0;
};
