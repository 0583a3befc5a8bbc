#include "host.h"

#include <dlfcn.h>
#include <malloc.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <map>
#include <mutex>
#include <new>
#include <thread>

namespace {

constexpr int MOST_THREADS = 1024;
std::atomic<Index> threads = 1;
thread_local bool in_part = false;

using Spare = std::multimap<Index, Vec *>;  // free scratch blocks, by capacity
// Each helper has its own, whose lines are in its core's cache. Whoever launches a kernel has the first.
Spare &launchers_spare = *new Spare;
thread_local Spare *spare = &launchers_spare;

// After each of its own operators, MindSpore's threads spin for milliseconds, on the cores that ours need. This
// sends them to sleep until its next operator. The two functions are in its headers, but no documented API.
void pause_mindspore_threads() {
  static void *library = dlopen("libmindspore_ops_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  static auto find = [](const char *name) { return library ? dlsym(library, name) : nullptr; };
  static auto its_pool = (void *(*)())find("_ZN9mindspore6kernel26GetActorMgrInnerThreadPoolEv");
  static auto stop_spinning = (void (*)(void *))find("_ZN9mindspore10ThreadPool20SetSpinCountMinValueEv");
  if (its_pool && stop_spinning) stop_spinning(its_pool());
}

// Where threads wait for a condition on atomics. Waking one takes about 200 us, so a shorter wait is spent awake.
class Signal {
 public:
  template <class Ready> void await(Ready ready) {
    for (auto end = Clock::now() + std::chrono::microseconds(200); Clock::now() < end; std::this_thread::yield())
      if (ready()) return;
    std::unique_lock lock(mutex_);
    sleepers_++, changed_.wait(lock, ready), sleepers_--;
  }

  void notify() {
    if (!sleepers_) return;
    std::lock_guard lock(mutex_);
    changed_.notify_all();
  }

 private:
  using Clock = std::chrono::steady_clock;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

// A thread's share of the parts. It takes them from the front, and others from the back.
class alignas(64) Share {
 public:
  void set(Range parts) { left_ = Span{int32_t(parts.begin), int32_t(parts.end)}; }

  // -1 if none is left.
  Index take(bool own) {
    for (Span now = left_; now.begin < now.end;)
      if (left_.compare_exchange_weak(now, Span{now.begin + own, now.end - !own})) return own ? now.begin : now.end - 1;
    return -1;
  }

 private:
  struct alignas(8) Span {
    int32_t begin, end;
  };
  std::atomic<Span> left_{Span{}};
};

// Not OpenMP: MindSpore launches kernels from several threads, each of which would get a team of its own,
// and idle teams spin on the cores that MindSpore's operators need.
// Each thread starts on the same share of the parts every time, so that it reads what it wrote in the layer before.
// No lock is taken on the way: a small layer is over in the time that a thread would sleep on one.
class Pool {
 public:
  void run(Index parts, const std::function<void(Index)> &work) {
    pause_mindspore_threads();
    for (; helpers_ < threads - 1; helpers_++) std::thread(&Pool::help, this, helpers_ + 1).detach();
    work_ = &work, unfinished_ = parts;
    for (Index number = 0; number < threads; number++) shares_[number].set(share(parts, number, threads));
    round_++, posted_.notify();
    drain(0);
    finished_.await([this] { return unfinished_ == 0; });
    if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void help(Index number) {
    spare = new Spare;
    for (Index seen = 0;; drain(number)) {
      posted_.await([&] { return round_ != seen && number < threads; });
      seen = round_;
    }
  }

  // A round cannot end while a part of it is taken, so `work_` is that part's even for a thread that comes late.
  void drain(Index number) {
    in_part = true;
    for (Index i = 0, count = threads; i < count; i++)
      for (Index part; (part = shares_[(number + i) % count].take(i == 0)) >= 0;) {
        try {
          (*work_)(part);
        } catch (...) {
          if (!failed_.exchange(true)) failure_ = std::current_exception();
        }
        if (--unfinished_ == 0) finished_.notify();
      }
    in_part = false;
  }

  Share shares_[MOST_THREADS];
  Signal posted_, finished_;
  const std::function<void(Index)> *work_ = nullptr;
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  Index helpers_ = 0;
  alignas(64) std::atomic<Index> round_ = 0;
  alignas(64) std::atomic<Index> unfinished_ = 0;
};

// Never destroyed: the helpers still wait on the pool when the process exits.
Pool &pool = *new Pool;
// A forked child has none of the helpers, and would wait for them to leave the condition variable.
[[maybe_unused]] const int forks_afresh = pthread_atfork(nullptr, nullptr, [] { new (&pool) Pool; });
constexpr std::align_val_t CACHE_LINE{64};

}  // namespace

std::mutex launch_mutex;

extern "C" void set_threads(int count) {
  std::lock_guard lock(launch_mutex);
  threads = std::clamp(count, 1, MOST_THREADS);
}

Index thread_count() { return in_part ? 1 : threads.load(); }

void run_parts(Index parts, const std::function<void(Index)> &work) {
  if (parts > 1 && thread_count() > 1) pool.run(parts, work);
  else for (Index part = 0; part < parts; part++) work(part);
}

// MindSpore raises on a result other than 0: 2 is its code for a wrong type. It passes an exception's message on.
int launch(void (*kernel)(const Tensors &), int tensors, int count, void **data, int *ranks, int64_t **shapes,
           const char **types) {
  if (tensors != VARIES) expect_count("tensors", count, tensors);
  Tensors args;
  for (int i = 0; i < count; i++) {
    if (std::strcmp(types[i], "float32") && std::strcmp(types[i], "int64")) return 2;  // the latter is a key
    Index size[4] = {1, 1, 1, 1};
    for (int axis = 0; axis < ranks[i]; axis++) size[std::min(axis, 3)] *= shapes[i][axis];
    args.push_back({static_cast<float *>(data[i]), size[0], size[1], size[2], size[3]});
  }
  std::lock_guard lock(launch_mutex);
#ifdef __GLIBC__
  // The first kernel runs just after the compiler, which leaves tens of megabytes free but resident.
  [[maybe_unused]] static int trimmed = malloc_trim(0);
#endif
  kernel(args);
  return 0;
}

Scratch::Scratch(Index vectors) : capacity_(vectors) {
  auto fit = spare->lower_bound(vectors);
  if (fit != spare->end()) {
    capacity_ = fit->first, data_ = fit->second;
    spare->erase(fit);
    return;
  }
  if (!spare->empty()) {  // the new block replaces the largest, so that growing shapes do not pile up blocks
    operator delete((--fit)->second, CACHE_LINE);
    spare->erase(fit);
  }
  data_ = static_cast<Vec *>(operator new(vectors * sizeof(Vec), CACHE_LINE));
}

Scratch::~Scratch() {
#ifdef __SANITIZE_ADDRESS__
  operator delete(data_, CACHE_LINE);  // a recycled, larger block would hide an overrun
#else
  spare->emplace(capacity_, data_);
#endif
}
