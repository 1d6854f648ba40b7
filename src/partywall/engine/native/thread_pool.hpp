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

  int size() const { return int(shares_.size()); }

  // Calls task(index, thread) for each index below `count`, lowest first. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, false, &task, call<Task>);
  }

  // The same, but each thread takes consecutive tasks, so that it reads their weights as one
  // stream.
  template <class Task>
  void run_in_stretches(int count, const Task& task) {
    dispatch(count, true, &task, call<Task>);
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  // The tasks that are left of one thread's share. It takes from the front, and a thread that has
  // finished its own takes from the back.
  struct alignas(8) Share {
    int front = 0;
    int back = 0;
  };
  struct alignas(64) SharedLine {
    std::atomic<Share> share;
  };

  template <class Task>
  static void call(const void* erased, int index, int thread) {
    (*static_cast<const Task*>(erased))(index, thread);
  }

  void dispatch(int count, bool in_stretches, const void* task, Call call);
  void drain(int thread);
  bool await_work(int thread);
  void stop();

  // A thread reads these three only while it holds a task, when they cannot change.
  alignas(64) const void* task_ = nullptr;
  Call call_ = nullptr;
  bool in_stretches_ = false;
  alignas(64) std::vector<SharedLine> shares_;
  alignas(64) std::atomic<int> unfinished_{0};

  alignas(64) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::vector<std::thread> helpers_;
};

}  // namespace partywall
