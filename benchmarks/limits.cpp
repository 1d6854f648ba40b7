// Prints what some threads can do together: multiply-adds a second on 16-bit integers, which are
// what Partywall's products use, and bytes a second from memory.
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include <sys/mman.h>

#if defined(__AVX512BW__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
using Vector = uint32_t __attribute__((vector_size(kBytes)));

inline void multiply_add(Vector& sum, Vector factor) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(factor));
#elif defined(__AVX2__)
  Vector product;
  asm volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(factor));
#else
  asm volatile("smlal %0.4s, %1.4h, %1.4h; smlal2 %0.4s, %1.8h, %1.8h" : "+w"(sum) : "w"(factor));
#endif
}

// The best of several rounds, in calls of `work` a second.
template <class Work>
double rate(int threads, Work work) {
  double best = 0;
  for (int round = 0; round < 7; round++) {
    const auto began = std::chrono::steady_clock::now();
    {
      std::vector<std::jthread> pool;
      for (int thread = 0; thread < threads; thread++) pool.emplace_back(work, thread);
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    best = std::max(best, threads / taken.count());
  }
  return best;
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  constexpr long kRepeats = 20'000'000;
  constexpr int kChains = 12, kStreams = 4, kBytesAhead = 1024;
  const double products = rate(threads, [](int) {
    Vector sums[kChains] = {}, factor = Vector{} + 3;
    for (long repeat = 0; repeat < kRepeats; repeat++) {
#pragma GCC unroll 16
      for (Vector& sum : sums) multiply_add(sum, factor);
    }
  });

  constexpr size_t kAll = size_t(2) << 30;
  const size_t each =
      kAll / threads / kBytes / kStreams - 37;  // so that streams differ in their cache sets
  auto* memory = static_cast<Vector*>(std::aligned_alloc(2 << 20, kAll));
  madvise(memory, kAll, MADV_HUGEPAGE);
  __builtin_memset(memory, 1, kAll);
  const double passes = rate(threads, [&](int thread) {
    Vector sum = {};
    for (size_t i = 0; i < each; i++) {
#pragma GCC unroll 16
      for (int stream = 0; stream < kStreams; stream++) {
        const Vector* at = memory + (thread * kStreams + stream) * each + i;
        __builtin_prefetch(at + kBytesAhead / kBytes);
        sum += *at;
      }
    }
    asm volatile("" : : "r"(sum[0] + sum[1] + sum[kBytes / 4 - 1]));
  });
  std::printf("%g %g\n", products * kRepeats * kChains * kBytes / 2,
              passes * each * kStreams * kBytes);
}
