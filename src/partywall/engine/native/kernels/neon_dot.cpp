#define PARTYWALL_QUADS
#include "kernels/arm.hpp"

namespace partywall {
namespace {

Words add_quads(Words inputs, Words weights, Words sum) {
  return Words(vdotq_s32(int32x4_t(sum), int8x16_t(inputs), int8x16_t(weights)));
}

Words add_bytes(Words inputs, Words codes, Words sum) { return add_quads(inputs, codes, sum); }

Words add_scaled(Words part, Words times, Words sum) { return sum + part * times; }

}  // namespace

extern const Kernels kNeonDotKernels = kernel_set("neon-dot");

}  // namespace partywall
