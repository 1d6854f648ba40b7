// What the Arm sets have in common.
#pragma once

#include <arm_neon.h>

#define PARTYWALL_WIDTH 4
#define PARTYWALL_ACCUMULATORS 24
#define PARTYWALL_SIGNED_WEIGHTS
#include "kernels/set.hpp"

namespace partywall {
namespace {

Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

Words add_pairs(Words a, Words b, Words sum) {
  const int16x4_t pair = vget_low_s16(int16x8_t(a));
  const int32x4_t first = vmlal_lane_s16(int32x4_t(sum), vmovn_s32(int32x4_t(b)), pair, 0);
  return Words(vmlal_lane_s16(first, vshrn_n_s32(int32x4_t(b), 16), pair, 1));
}

Shorts rounded_product(Shorts a, Shorts b) { return vqrdmulhq_s16(a, b); }

Bytes to_bytes(Ints words) { return __builtin_convertvector(words, Bytes); }

Floats widen(F16s values) { return vcvt_f32_f16(float16x4_t(values)); }

}  // namespace
}  // namespace partywall
