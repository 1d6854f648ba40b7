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
  // Not a power of two: with so few bits, none can be spared.
  if (operand == Operand::byte_weight) return 127 / (largest + 0x1p-50f);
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
      store(slots + 1 + i / 2, __builtin_convertvector(whole, F16s));
    }
  }
}

// Part 0 or 1 of a slot of bytes, as pairs of 16-bit integers.
template <int Part>
PARTYWALL_INLINE Words pairs_in(Words bytes) {
  return Words(Shorts(Part == 0 ? bytes : bytes << 8) >> 8);
}

template <bool Bytes>
struct WeightProduct {
  static constexpr int kParts = Bytes ? 2 : 1;  // slots of inputs for each slot of weights
  // From the weights in use to those that will be needed soon.
  static constexpr uintptr_t kBytesAhead = 16 * kLanes * sizeof(uint32_t);
  Panels weights;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    const size_t stride = size_t(weights.slots) * kLanes;
    const uint32_t* words = weights.words + panel * stride;
    const float* inputs = in.data;
    for (int left = weights.slots; left > 0;) {
      const uint32_t* const weight_scales = words;
      const float* const input_scales = inputs;
      const bool first = left == weights.slots;
      const int count = smaller(kBlock / 2 / kParts, left - 1);
      left -= 1 + count;
      words += kLanes;
      inputs++;

      Tile<Words, RowCount, PanelCount> dots{};
      for (const uint32_t* end = words + count * kLanes; words < end; words += kLanes) {
        const auto add = [&](auto unpack) {
          dots.update(
              [&](int r) { return Words{} + load<uint32_t>(inputs + r * in.stride); },
              [&](int p, int lane) { return unpack(load<Words>(words + p * stride + lane)); },
              add_pairs);
          inputs++;
        };
        PARTYWALL_UNROLL
        for (int p = 0; p < PanelCount; p++) {
          __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(words + p * stride) + kBytesAhead));
        }
        if constexpr (Bytes) {
          add([](Words slot) { return pairs_in<0>(slot); });
          // The slot is loaded again, since there is no register to keep it in.
          asm volatile("" ::: "memory");
          add([](Words slot) { return pairs_in<1>(slot); });
        } else {
          add([](Words slot) { return slot; });
        }
      }
      dots.each(out, [&](Words dot, float* at, int r, int p, int lane) {
        const Floats scale = input_scales[r * in.stride] * load(weight_scales + p * stride + lane);
        const Floats term = __builtin_convertvector(Ints(dot), Floats) * scale;
        store(at, first ? term : load(at) + term);
      });
    }
  }
};

void matmul(Rows in, int rows, Panels weights, Rows out) {
  if (weights.bytes) return multiply(in, rows, WeightProduct<true>{weights}, weights.count, out);
  multiply(in, rows, WeightProduct<false>{weights}, weights.count, out);
}

}  // namespace
}  // namespace partywall
