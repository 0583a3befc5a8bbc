// Where things lie: index tables, and the pixels of y and the taps of w in a padded x.
#pragma once
#include "conv.h"
#include "matmul.h"

// The offsets of a three-dimensional grid, given each axis's length and step.
inline std::vector<Index> grid(Index planes, Index plane, Index rows, Index row, Index columns, Index step) {
  std::vector<Index> offsets(planes * rows * columns);
  Index *next = offsets.data();
  for (Index p = 0; p < planes; p++)
    for (Index i = 0; i < rows; i++)
      for (Index j = 0; j < columns; j++) *next++ = p * plane + i * row + j * step;
  return offsets;
}

inline std::vector<Index> steps(Index count, Index step) { return grid(1, 0, 1, 0, count, step); }

// The (c x n) matrix of a tensor's (n x c), in strips of one vector of its rows. Those are plain copies.
struct Transposed {
  const Tensor from;
  const Index strips = ceil_div(from.c, LANES), step = odd_lines(from.n * LANES) / LANES;
  Scratch memory{strips * step};
  const std::vector<Index> rows = grid(1, 0, strips, step * LANES, LANES, 1), columns = steps(from.n, LANES);

  explicit Transposed(Tensor from) : from(from) {
    constexpr Index TOGETHER = 8;  // rows of `from`
    run_each(ceil_div(from.n, TOGETHER), [from, to = +memory, step = step](Index job) {
      const Range mine = block_at(job * TOGETHER, TOGETHER, from.n);
      each_vector(from.c, [=](Index c, Index count) INLINED {
        Vec *strip = to + c / LANES * step;
        for (Index i = mine.begin; i < mine.end; i++) strip[i] = load(from.data + i * from.c + c, count);
      });
    });
  }
  Indexed matrix(bool pairs) const { return {memory.floats(), rows.data(), columns.data(), pairs}; }
};

// A tensor's (n x c) matrix as it lies.
struct Plain {
  const Tensor from;
  const std::vector<Index> rows = steps(from.n, from.c), columns = steps(from.c, 1);

  Indexed matrix(bool pairs) const { return {from.data, rows.data(), columns.data(), pairs}; }
};

// Calls visit(offset in a tensor of `channels` channels, offset in the run, count) for each image that a run of
// pixels touches. Pixels are counted through the whole batch.
template <class Visit> INLINE void each_image(Index area, Index channels, Range run, Visit visit) {
  for (Index p = run.begin, count; p < run.end; p += count) {
    count = std::min(run.end - p, area - p % area);
    visit(p / area * channels * area + p % area, p - run.begin, count);
  }
}

// The layout of one padded plane of x.
struct Frame {
  const Conv c;
  Index height = std::max(c.top + c.x.h, (c.y.h - 1) * c.stride_h + (c.w.h - 1) * c.dilation_h + 1);
  Index width = std::max(c.left + c.x.w, (c.y.w - 1) * c.stride_w + (c.w.w - 1) * c.dilation_w + 1);

  Index area() const { return height * width; }
  Index row(Index i) const { return (c.top + i) * width + c.left; }
  auto pixels(Index images, Index step) const {
    return grid(images, step, c.y.h, c.stride_h * width, c.y.w, c.stride_w);
  }
  auto taps(Index channels, Index step) const {
    return grid(channels, step, c.w.h, c.dilation_h * width, c.w.w, c.dilation_w);
  }
};
