#include <immintrin.h>

#define PARTYWALL_WIDTH 8
#define PARTYWALL_ACCUMULATORS 12
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

Words add_pairs(Words a, Words b, Words sum) {
  // Given intrinsics, GCC regroups the additions and runs out of registers.
  Words products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  return sum;
}

Floats widen(F16s values) { return _mm256_cvtph_ps(__m128i(values)); }

}  // namespace

extern const Kernels kAvx2Kernels = kernel_set("avx2");

}  // namespace partywall
