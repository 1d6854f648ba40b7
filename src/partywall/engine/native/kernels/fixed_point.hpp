// Products with weights, in 16-bit fixed point. A block's dot product is an exact integer, so
// only the order in which blocks are added matters, and that is fixed.
#pragma once

#include "kernels/elementwise.hpp"
#include "kernels/tiles.hpp"

namespace partywall {
namespace {

// The Euclidean lengths that blocks are scaled to. Their product is below 2^31, with room for
// rounding, so by Cauchy-Schwarz no dot product overflows.
constexpr float kActivationLength = 32700;
constexpr float kWeightLength = 65400;

float block_multiplier(const float* in, int count, Operand operand) {
  // The small term stands in for squares that underflow, and for a block of zeros.
  const float length = __builtin_sqrtf(
      sum_of(count, [&](int i) { return load(in + i) * load(in + i); }) + 0x1p-100f);
  if (operand == Operand::activation) return kActivationLength / length;
  const float largest =
      max_of(count, [&](int i) { return Floats(load<Words>(in + i) & ~kSignBit); });
  const float limit =
      largest * kWeightLength > length * 32767 ? 32767 / largest : kWeightLength / length;
  // A power of two keeps every bit of all but a block's smallest bf16 weights.
  return Floats(Words(splat(limit)) & 0x7f800000u)[0];
}

void to_fixed_point(const float* in, int count, Operand operand, float* slots) {
  for (; count > 0; count -= kBlock, in += kBlock, slots += kSlotsPerBlock) {
    const int size = smaller(kBlock, panels_for(count) * kLanes);
    const float multiplier = block_multiplier(in, size, operand);
    slots[0] = 1.0f / multiplier;
    for (int i = 0; i < size; i += kWidth) {
      const Words whole = Words(load(in + i) * multiplier + kRounder);
      store(slots + 1 + i / 2, __builtin_convertvector(whole, Halves));
    }
  }
}

struct WeightProduct {
  Panels weights;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    constexpr int kPrefetchSlots = 16;
    const size_t stride = size_t(weights.slots) * kLanes;
    const uint32_t* const words = weights.words + panel * stride;
    for (size_t block = 0; block < size_t(weights.slots); block += kSlotsPerBlock) {
      Tile<Words, RowCount, PanelCount> dots{};
      const size_t end = smaller(block + kSlotsPerBlock, weights.slots);
      for (size_t slot = block + 1; slot < end; slot++) {
        PARTYWALL_UNROLL
        for (int p = 0; p < PanelCount; p++) {
          __builtin_prefetch(words + p * stride + (slot + kPrefetchSlots) * kLanes);
        }
        dots.update(
            [&](int r) { return Words{} + load<uint32_t>(in.data + r * in.stride + slot); },
            [&](int p, int lane) { return load<Words>(words + p * stride + slot * kLanes + lane); },
            add_pairs);
      }
      dots.each(out, [&](Words dot, float* at, int r, int p, int lane) {
        const Floats scale =
            in.data[r * in.stride + block] * load(words + p * stride + block * kLanes + lane);
        const Floats term = __builtin_convertvector(Ints(dot), Floats) * scale;
        store(at, block == 0 ? term : load(at) + term);
      });
    }
  }
};

void project(Rows in, int rows, Panels weights, Rows out) {
  multiply(in, rows, WeightProduct{weights}, weights.count, out);
}

}  // namespace
}  // namespace partywall
