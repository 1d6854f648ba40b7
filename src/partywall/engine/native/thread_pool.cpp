#include "thread_pool.hpp"

#include <algorithm>
#include <cfenv>
#include <chrono>

namespace partywall {
namespace {

// Long enough to bridge the gap between two steps, so that a busy engine never pays for a wake-up.
constexpr auto kPatience = std::chrono::milliseconds(1);

// Polls briefly, then offers the core to others, such as the thread that serves HTTP.
template <class Condition>
bool poll(const Condition& holds) {
  for (int spin = 0; spin < 256; spin++) {
    if (holds()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(std::max(1, threads)) {
  try {
    for (int thread = 1; thread < threads; thread++) {
      helpers_.emplace_back([this, thread] {
        std::fesetenv(FE_DFL_ENV);
        while (await_work(thread)) drain(thread);
      });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::dispatch(int count, bool in_stretches, const void* task, Call call) {
  if (count == 1 || helpers_.empty()) {
    for (int index = 0; index < count; index++) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  in_stretches_ = in_stretches;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = 0, front = 0; thread < size(); thread++) {
    const int back = front + (count + size() - 1 - thread) / size();
    shares_[thread].share.store({front, back}, std::memory_order_release);
    if (in_stretches) front = back;
  }
  // A write, so that a helper on its way to sleep either is counted here or sees its share.
  if (sleepers_.fetch_add(0) > 0) {
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  // Waits for tasks, not threads: a helper that the system has set aside holds nobody up.
  while (!poll([this] { return unfinished_ == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  int finished = 0;
  for (int turn = 0; turn < size(); turn++) {
    const int owner = (thread + turn) % size();
    std::atomic<Share>& share = shares_[owner].share;
    for (Share left = share.load(); left.front < left.back;) {
      const Share rest = turn ? Share{left.front, left.back - 1} : Share{left.front + 1, left.back};
      if (!share.compare_exchange_weak(left, rest)) continue;
      const int taken = turn ? rest.back : left.front;
      call_(task_, in_stretches_ ? taken : taken * size() + owner, thread);
      finished++;
      left = rest;
    }
  }
  unfinished_ -= finished;
}

bool ThreadPool::await_work(int thread) {
  const auto has_work = [&] {
    const Share left = shares_[thread].share.load();
    return left.front < left.back;
  };
  const auto deadline = std::chrono::steady_clock::now() + kPatience;
  do {
    if (poll(has_work)) return true;
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  sleepers_++;
  wake_.wait(lock, [&] { return stopping_ || has_work(); });
  sleepers_--;
  return !stopping_;
}

}  // namespace partywall
