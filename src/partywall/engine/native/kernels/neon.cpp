#include "kernels/arm.hpp"

namespace partywall {
namespace {

Words add_bytes(Words inputs, Words codes, Words sum) {
  const int8x16_t a = int8x16_t(inputs), b = int8x16_t(codes);
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return Words(Halves(sum) + Halves(vpaddq_s16(low, vmull_high_s8(a, b))));
}

Words add_scaled(Words part, Words times, Words sum) {
  return sum + Words(vpaddlq_s16(int16x8_t(part))) * (times >> 16);
}

}  // namespace

extern const Kernels kNeonKernels = kernel_set("neon");

}  // namespace partywall
