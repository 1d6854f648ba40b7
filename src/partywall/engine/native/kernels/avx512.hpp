// What the two AVX-512 sets have in common.
#pragma once

#include <immintrin.h>

#define PARTYWALL_WIDTH 16
#define PARTYWALL_ACCUMULATORS 24
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

Floats widen(F16s values) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(values)); }

}  // namespace
}  // namespace partywall
