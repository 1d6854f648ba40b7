// A pool of threads that share out numbered tasks. Tasks write disjoint outputs, so neither the
// number of threads nor who takes which task can change a result.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace partywall {

class ThreadPool {
 public:
  // The thread that calls run() counts as one of `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return int(helpers_.size()) + 1; }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  void dispatch(int count, const void* task, Call call);
  void drain(int thread);
  bool await_work();
  void stop();

  // A thread reads these three only while it holds a task, when they cannot change.
  alignas(64) const void* task_ = nullptr;
  Call call_ = nullptr;
  int count_ = 0;
  std::atomic<int> unclaimed_{0};
  alignas(64) std::atomic<int> unfinished_{0};

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace partywall
