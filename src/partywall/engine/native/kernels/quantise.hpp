// From floats to the integers that products take.
#pragma once

#include "kernels/elementwise.hpp"

namespace partywall {
namespace {

float block_multiplier(const float* in, int count, Scaling scaling) {
  // The small term stands in for squares that underflow, and for a block of zeros.
  const float length = __builtin_sqrtf(
      sum_of(count, [&](int i) { return load(in + i) * load(in + i); }) + 0x1p-100f);
  if (scaling == Scaling::activation) return kActivationLength / length;
  const float largest =
      max_of(count, [&](int i) { return Floats(load<Words>(in + i) & ~kSignBit); });
  // Not a power of two: with so few bits, none can be spared.
  if (scaling == Scaling::byte_weight) return 127 / (largest + 0x1p-50f);
  const float limit =
      largest * kWeightLength > length * 32767 ? 32767 / largest : kWeightLength / length;
  // A power of two keeps every bit of all but a block's smallest bf16 weights.
  return Floats(Words(splat(limit)) & 0x7f800000u)[0];
}

void to_fixed_point(const float* in, int count, Scaling scaling, float* slots) {
  for (; count > 0; count -= kBlock, in += kBlock, slots += kFixedBlockSlots) {
    const int size = smaller(kBlock, panels_for(count) * kLanes);
    const float multiplier = block_multiplier(in, size, scaling);
    slots[0] = 1.0f / multiplier;
    for (int i = 0; i < size; i += kWidth) {
      const Words whole = Words(load(in + i) * multiplier + kRounder);
      store(slots + 1 + i / 2, __builtin_convertvector(whole, F16s));
    }
  }
}

// Every lane gets the join of all. The order depends on the width, so the join must be exact.
template <int Distance = 1, class Vector, class Join>
PARTYWALL_INLINE Vector folded(Vector x, Join join) {
  if constexpr (Distance == kWidth) {
    return x;
  } else {
    return folded<2 * Distance>(join(x, exchanged<Distance>(x)), join);
  }
}

// Never zero. They are compared as integers, so that a NaN wins and reaches the scale.
PARTYWALL_INLINE float largest_magnitude(const float* in, int size) {
  const auto greater = [](Ints a, Ints b) { return a > b ? a : b; };
  Ints magnitudes{};
  for (int i = 0; i < size; i += kWidth) {
    magnitudes = greater(magnitudes, Ints(load<Words>(in + i) & ~kSignBit));
  }
  return Floats(folded(magnitudes, greater))[0] + 0x1p-50f;
}

// A block of 8-bit activations. After its scale come the dot product that is owed for kByteZero
// and, for nibbles, each group's sum times kBaseUnit, in 16 bits.
template <bool ForNibbles>
struct ByteOperand {
  // With no instruction for whole bytes they take 16 bits each, in the order 0, 2, 1, 3.
  static constexpr bool kIsWide = !ForNibbles && !kHasQuads;
  static constexpr int kHeader = 2 + (ForNibbles ? kBlock / kNibbleGroup / 2 : 0);
  static_assert(kHeader <= kSpareOperandSlots);
  static constexpr int kSlots = kHeader + kBlock / (kIsWide ? 2 : 4);

  static void write(const float* in, int count, float* slots) {
    const int end = panels_for(count) * kLanes;
    // Finding a scale is one long chain, so all are found first, and the CPU overlaps them.
    for (int i = 0; i < end; i += kBlock) {
      slots[i / kBlock * kSlots] = largest_magnitude(in + i, smaller(kBlock, end - i));
    }
    for (int i = 0; i < end; i += kBlock) {
      write_block(in + i, smaller(kBlock, end - i), slots + i / kBlock * kSlots);
    }
  }

 private:
  static PARTYWALL_INLINE void write_block(const float* in, int size, float* slots) {
    const auto plus = [](Ints a, Ints b) { return Ints(Words(a) + Words(b)); };
    const float largest = slots[0];
    const float multiplier = 127 / largest;
    slots[0] = largest * (1.0f / 127);
    if (ForNibbles) __builtin_memset(slots + 2, 0, (kHeader - 2) * sizeof(float));

    Ints total{};
    for (int start = 0; start < size; start += kNibbleGroup) {
      Ints sum{};
      PARTYWALL_UNROLL
      for (int i = start; i < start + kNibbleGroup; i += kWidth) {
        if (i >= size && !ForNibbles) break;
        const Floats scaled = i < size ? load(in + i) * multiplier : Floats{};
        const Ints whole = Ints(Words(scaled + kRounder) - Words(splat(kRounder)));
        sum = plus(sum, whole);
        if constexpr (kIsWide) {
          const Ints paired = shuffled(whole, [](int k) { return k % 4 % 3 ? k ^ 3 : k; });
          store(slots + kHeader + i / 2, __builtin_convertvector(paired, F16s));
        } else {
          store(slots + kHeader + i / 4, to_bytes(whole));
        }
      }
      total = plus(total, sum);
      if (ForNibbles) {
        store(reinterpret_cast<char*>(slots + 2) + 2 * (start / kNibbleGroup),
              uint16_t(uint32_t(folded(sum, plus)[0]) * kBaseUnit));
      }
    }
    store(slots + 1, uint32_t(folded(total, plus)[0]) * uint32_t(-kByteZero));
  }
};

// A block of 8-bit activations in a reduced range. After its scale come its groups: each has a step
// that multiplies that scale, what its dot product owes for kByteZero, and its bytes. A sum of 16
// bits has no room to waste, so each group is scaled until it meets one of three limits: on a run's
// length, on a byte, and on a pair's sum, beyond which x86's instruction would saturate.
struct ReducedOperand {
  static constexpr int kGroups = kBlock / kReducedGroup;
  static constexpr int kGroupSlots = 2 + kReducedGroup / 4;
  static constexpr int kSlots = 1 + kGroups * kGroupSlots;

  static void write(const float* in, int count, float* slots) {
    const int end = panels_for(count) * kLanes;
    for (int i = 0; i < end; i += kBlock, slots += kSlots) {
      write_block(in + i, smaller(kBlock, end - i), slots);
    }
  }

 private:
  static constexpr int kVectors = kReducedGroup / kWidth;

  static PARTYWALL_INLINE Floats vector_of(const float* in, int size, int v) {
    return v * kWidth < kLanes || size > kLanes ? load(in + v * kWidth) : Floats{};
  }

  // Each lane gets the sum over its run, in an order that the width does not change.
  template <class Vector>
  static PARTYWALL_INLINE Vector sums_of_runs(Vector (&terms)[kVectors]) {
    PARTYWALL_UNROLL
    for (int half = kVectors / 2; half > 0; half /= 2) {
      PARTYWALL_UNROLL
      for (int v = 0; v < half; v++) terms[v] += terms[v + half];
    }
    if constexpr (kWidth > 8) terms[0] += exchanged<8>(terms[0]);
    if constexpr (kWidth > 4) terms[0] += exchanged<4>(terms[0]);
    return terms[0] + exchanged<1>(terms[0]);
  }

  // The least value that may become 127. Squares are compared as integers, so that a NaN wins.
  static PARTYWALL_INLINE float range_of(const float* in, int size) {
    constexpr float kPerLength = 127 / (kActivationRunLength - kRunRounding);
    const auto greater = [](Words a, Words b) { return a > b ? a : b; };
    Floats squares[kVectors];
    Words most{};
    PARTYWALL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      const Floats values = vector_of(in, size, v);
      const Floats pairs = values + exchanged<1>(values);
      squares[v] = values * values;
      most = greater(most, greater(Words(squares[v]), Words(pairs * pairs)));
    }
    most = greater(most, Words(sums_of_runs(squares) * (kPerLength * kPerLength)));
    // The small term stands in for squares that underflow, and for a group of zeros.
    return __builtin_sqrtf(Floats(folded(most, greater))[0] + 0x1p-100f);
  }

  static PARTYWALL_INLINE void write_block(const float* in, int size, float* slots) {
    const int groups = (size + kReducedGroup - 1) / kReducedGroup;
    const auto group_at = [&](int group) { return slots + 1 + group * kGroupSlots; };
    // Each group's range waits in the place of its step.
    uint32_t widest = 0;
    for (int g = 0; g < groups; g++) {
      *group_at(g) = range_of(in + g * kReducedGroup, size - g * kReducedGroup);
      const uint32_t bits = load<uint32_t>(group_at(g));
      widest = bits > widest ? bits : widest;
    }
    const float unit = load<float>(&widest) * (1 / (kMostActivationStep - kStepRoom));
    slots[0] = unit * (1.0f / 127);
    for (int g = 0; g < groups; g++) {
      write_group(in + g * kReducedGroup, size - g * kReducedGroup, unit, group_at(g));
    }
  }

  static PARTYWALL_INLINE void write_group(const float* in, int size, float unit, float* slots) {
    const float above = slots[0] / unit + kStepUp + kRounder;
    const float multiplier = 127 / ((above - kRounder) * unit);
    Words wholes[kVectors];
    PARTYWALL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      wholes[v] = Words(vector_of(in, size, v) * multiplier + kRounder) - Words(splat(kRounder));
      store(slots + 2 + v * kWidth / 4, to_bytes(Ints(wholes[v])));
    }
    const uint32_t step = load<uint32_t>(&above) & 0xffff;
    const Words owed = sums_of_runs(wholes) * uint32_t(-kByteZero);
    store(slots, for_each_sum(step));
    store(slots + 1, kHasQuads ? owed[0] + owed[2] : owed[2] << 16 | (owed[0] & 0xffff));
  }
};

void to_operand(const float* in, int count, Operand operand, float* slots) {
  if (operand == Operand::fixed) return to_fixed_point(in, count, Scaling::activation, slots);
  if (operand == Operand::for_rotated_bytes) return ByteOperand<false>::write(in, count, slots);
  if (operand == Operand::for_reduced_bytes) return ReducedOperand::write(in, count, slots);
  ByteOperand<true>::write(in, count, slots);
}

// Each lane tries one base.
void grid_errors(const float* values, int count, int step, float* errors) {
  const float per_step = 1.0f / float(step);
  for (int first = 0; first < kLanes; first += kWidth) {
    Floats starts;
    for (int i = 0; i < kWidth; i++) starts[i] = float((first + i) * kBaseUnit) * per_step;
    Floats sums[2] = {};
    for (int i = 0; i < count; i += 2) {
      PARTYWALL_UNROLL
      for (int k = 0; k < 2; k++) {
        const Floats wanted = values[i + k] * per_step - starts;
        Floats code = select(wanted > 0.0f, wanted, Floats{});
        code = select(code < 15.0f, code, splat(15)) + kRounder - kRounder;
        sums[k] += (wanted - code) * (wanted - code);
      }
    }
    store(errors + first, (sums[0] + sums[1]) * float(step * step));
  }
}

}  // namespace
}  // namespace partywall
