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

// Waking a sleeping thread takes about as long as this, so a shorter wait is spent awake.
template <class Ready> void spin_until(Ready ready) {
  auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!ready() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
}

// Not OpenMP: MindSpore launches kernels from several threads, each of which would get a team of its own,
// and idle teams spin on the cores that MindSpore's operators need.
// Each thread starts on the same share of the parts every time, so that it reads what it wrote in the layer before.
class Pool {
 public:
  void run(Index parts, const std::function<void(Index)> &work) {
    pause_mindspore_threads();
    std::unique_lock lock(mutex_);
    for (; helpers_ < threads - 1; helpers_++) std::thread(&Pool::help, this, helpers_ + 1).detach();
    work_ = &work, waiting_ = unfinished_ = parts;
    shares_.resize(threads);
    for (Index number = 0; number < threads; number++) shares_[number] = share(parts, number, threads);
    posted_.notify_all();
    drain(lock, 0);
    await(finished_, lock, [this] { return unfinished_ == 0; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  template <class Ready> static void await(std::condition_variable &signal, Lock &lock, Ready ready) {
    lock.unlock();
    spin_until(ready);
    lock.lock();
    signal.wait(lock, ready);
  }

  void help(Index number) {
    spare = new Spare;
    Lock lock(mutex_);
    for (;;) {
      await(posted_, lock, [&] { return waiting_ > 0 && number < threads; });
      drain(lock, number);
    }
  }

  // The next part of a thread's own share, or else the last of the largest.
  Index take(Index number) {
    waiting_--;
    if (shares_[number].size()) return shares_[number].begin++;
    return --std::max_element(shares_.begin(), shares_.end(), [](Range a, Range b) {
               return a.size() < b.size();
             })->end;
  }

  void drain(Lock &lock, Index number) {
    while (waiting_ > 0) {
      Index part = take(number);
      std::exception_ptr failure;
      lock.unlock();
      in_part = true;
      try {
        (*work_)(part);
      } catch (...) {
        failure = std::current_exception();
      }
      in_part = false;
      lock.lock();
      if (failure) failure_ = failure;
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_, finished_;
  const std::function<void(Index)> *work_ = nullptr;
  std::vector<Range> shares_;
  std::exception_ptr failure_;
  Index helpers_ = 0;
  std::atomic<Index> waiting_ = 0, unfinished_ = 0;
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
  threads = std::max(count, 1);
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
