// Prints what some threads can do together: exact multiply-adds a second with weights of 16, 8 and
// 4 bits, and bytes a second from memory.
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

// Returns how many it has done.
template <int Bits>
inline int multiply_add(Vector& sum, Vector factor) {
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#if defined(__AVX512VNNI__)
#define ENCODING ""
#else
#define ENCODING "%{vex%} "
#endif
  if (Bits < 16) {
    asm volatile(ENCODING "vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(factor));
    return kBytes;
  }
  asm volatile(ENCODING "vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(factor));
#elif defined(__AVX2__)
  Vector product;
  if (Bits == 4) {
    asm volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0"
                 : "+v"(sum), "=&v"(product)
                 : "v"(factor));
    return kBytes;
  }
  asm volatile("vpmaddwd %2, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(factor));
#else
#if defined(__ARM_FEATURE_DOTPROD)
  if (Bits < 16) {
    asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(factor));
    return kBytes;
  }
#endif
  asm volatile("smlal %0.4s, %1.4h, %1.4h; smlal2 %0.4s, %1.8h, %1.8h" : "+w"(sum) : "w"(factor));
#endif
  return kBytes / 2;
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

template <int Bits>
double products(int threads) {
  constexpr long kRepeats = 20'000'000;
  constexpr int kChains = 12;
  const double passes = rate(threads, [](int) {
    Vector sums[kChains] = {}, factor = Vector{} + 3;
    for (long repeat = 0; repeat < kRepeats; repeat++) {
#pragma GCC unroll 16
      for (Vector& sum : sums) multiply_add<Bits>(sum, factor);
    }
  });
  Vector unused = {};
  return passes * kRepeats * kChains * multiply_add<Bits>(unused, unused);
}

int main(int, char** arguments) {
  const int threads = std::atoi(arguments[1]);
  constexpr int kStreams = 4, kBytesAhead = 2048;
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
  std::printf("%g %g %g %g\n", products<16>(threads), products<8>(threads), products<4>(threads),
              passes * each * kStreams * kBytes);
}
