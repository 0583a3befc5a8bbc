// What every kernel gets from its surroundings: tensors, threads and scratch memory.
#pragma once
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "layouts.h"
#include "simd.h"

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// A float32 tensor seen as (n, c, h, w). Missing axes are 1, and further ones are folded into w.
struct Tensor {
  float *data;
  Index n, c, h, w;
  Index area() const { return h * w; }
  Index size() const { return n * c * h * w; }
  float *plane(Index image, Index channel) const { return data + (image * c + channel) * area(); }
  Tensor images(Range some) const { return {data ? plane(some.begin, 0) : nullptr, some.size(), c, h, w}; }
  float &operator[](Index i) const { return data[i]; }
};

using Tensors = std::vector<Tensor>;

// Throws unless Python has handed over as many tensors, or settings, as the kernel reads.
inline void expect_count(const char *what, Index given, Index expected) {
  if (given != expected)
    throw std::invalid_argument(std::string("Python and C++ disagree on the number of ") + what + ": " +
                                std::to_string(given) + " and " + std::to_string(expected));
}

// A tensor of settings, as a struct of floats. Those of the `Fusable` cells are declared beside their kernels.
template <class Record> Record record_of(const float *values, Index count) {
  expect_count("settings", count, sizeof(Record) / sizeof(float));
  Record record;
  std::memcpy(&record, values, sizeof record);
  return record;
}
template <class Record> Record record_of(const Tensor &settings) {
  return record_of<Record>(settings.data, settings.size());
}

// Likewise a table of any number of them.
template <class Record> std::vector<Record> records_of(const float *values, Index count) {
  constexpr Index FLOATS = sizeof(Record) / sizeof(float);
  std::vector<Record> records(std::max<Index>(count / FLOATS, 1));
  expect_count("settings", count, records.size() * FLOATS);
  std::memcpy(records.data(), values, count * sizeof(float));
  return records;
}

// Likewise one record, and after it a table of others.
template <class Head, class Record> std::pair<Head, std::vector<Record>> head_and_records_of(const Tensor &settings) {
  Index own = std::min<Index>(sizeof(Head) / sizeof(float), settings.size());
  return {record_of<Head>(settings.data, own), records_of<Record>(settings.data + own, settings.size() - own)};
}

extern std::mutex launch_mutex;  // one kernel at a time: each uses all the threads

constexpr int VARIES = -1;  // for a kernel that takes any number of tensors, or works out how many
int launch(void (*kernel)(const Tensors &), int tensors, int count, void **data, int *ranks, int64_t **shapes,
           const char **types);

// Defines an entry point for `ops.Custom`. Its body sees `args`: the inputs, then the outputs, `tensors` in all.
#define KERNEL(Name, tensors)                                                                                     \
  void Name##Body(const Tensors &args);                                                                           \
  extern "C" int Name(int count, void **data, int *ranks, int64_t **shapes, const char **types, void *, void *) { \
    return launch(Name##Body, tensors, count, data, ranks, shapes, types);                                        \
  }                                                                                                               \
  void Name##Body(const Tensors &args)

// The padding before an axis. A negative setting means MindSpore's "same", which depends on the sizes.
inline Index leading_padding(float setting, Index in, Index out, Index window, Index stride) {
  return setting >= 0 ? Index(setting) : std::max<Index>((out - 1) * stride + window - in, 0) / 2;
}

inline Range block_at(Index begin, Index size, Index end) { return {begin, std::min(begin + size, end)}; }

// Piece number `part` of [0, count) cut into `parts` even pieces.
inline Range share(Index count, Index part, Index parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// The threads that work started now would get: one, within a part.
Index thread_count();

// Runs work(0) ... work(parts - 1) on the pool. Results never depend on which thread takes a part.
void run_parts(Index parts, const std::function<void(Index)> &work);

// Runs work(range) on pieces of [0, count): several a thread, since the data loader can hold one up.
inline void run_shares(Index count, const std::function<void(Range)> &work) {
  Index parts = std::min(count, thread_count() == 1 ? 1 : 4 * thread_count());
  run_parts(parts, [&](Index part) { work(share(count, part, parts)); });
}

// Likewise work(0) ... work(count - 1).
template <class Work> void run_each(Index count, Work work) {
  run_shares(count, [&](Range mine) {
    for (Index i = mine.begin; i < mine.end; i++) work(i);
  });
}

// Uninitialised vectors. The memory is recycled, because fresh pages cost more than the work done in them.
class Scratch {
 public:
  explicit Scratch(Index vectors);
  Scratch(const Scratch &) = delete;
  ~Scratch();
  operator Vec *() const { return data_; }
  float *floats() const { return reinterpret_cast<float *>(data_); }

 private:
  Vec *data_ = nullptr;
  Index capacity_;
};
