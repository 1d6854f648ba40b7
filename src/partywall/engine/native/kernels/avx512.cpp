#include <immintrin.h>

#define PARTYWALL_WIDTH 16
#define PARTYWALL_ACCUMULATORS 24
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

Words add_pairs(Words a, Words b, Words sum) {
  return sum + Words(_mm512_madd_epi16(__m512i(a), __m512i(b)));
}

Floats widen(Halves halves) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(halves)); }

}  // namespace

extern const Kernels kAvx512Kernels = kernel_set("avx512");

}  // namespace partywall
