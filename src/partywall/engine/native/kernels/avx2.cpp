#include <immintrin.h>

#define PARTYWALL_WIDTH 8
#define PARTYWALL_ACCUMULATORS 12
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

Words add_pairs(Words a, Words b, Words sum) {
  return sum + Words(_mm256_madd_epi16(__m256i(a), __m256i(b)));
}

Floats widen(Halves halves) { return _mm256_cvtph_ps(__m128i(halves)); }

}  // namespace

extern const Kernels kAvx2Kernels = kernel_set("avx2");

}  // namespace partywall
