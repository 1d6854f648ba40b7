// How weights and their inputs are laid out for a product. A row of either is a run of 32-bit
// slots: for each block of kBlock values, a float scale, perhaps a header, and then integers.
//
// These functions are static because each instruction set compiles its own copy.
#pragma once

namespace partywall {

constexpr int kBlock = 256;

enum class Scheme {
  // Signed integers. In 8 bits, a slot's high bytes are one pair of weights, and its low the next.
  fixed,
  // After a Hadamard rotation, as bytes from which kByteZero is subtracted. In 4 bits, such a byte
  // is code * step + base, with a step and a base for each group. The header is a slot of steps
  // and a slot of bases; a slot of codes has four weights in its low nibbles, then four in its
  // high.
  rotated,
  // As rotated in 8 bits, but scaled so that runs of products can be added in 16 bits. The header
  // is a slot of steps, and a weight is multiplied by its group's.
  reduced,
  // A GGUF file's own codes. A weight is the 16-bit integer nearest code * scale / 2^(bits - 1),
  // plus an offset. The header has each group's scale and perhaps offset, in 16 bits. A slot has
  // one pair of codes after another, from the top of its two halves down.
  grouped,
};

struct Packing {
  Scheme scheme = Scheme::fixed;
  int bits = 16;
  int group = kBlock;
  bool offsets = false;
};

constexpr int kByteZero = 128;
constexpr int kNibbleGroup = 32;
// A step is kLeastStep plus its nibble, and a base is kBaseUnit times its nibble.
constexpr int kLeastStep = 2;
constexpr int kBaseUnit = 5;

// In a reduced range, each group has two runs of 16 values: its even pairs, and its odd ones. These
// are the greatest Euclidean lengths of a run. Their product is below 2^15, so by Cauchy-Schwarz a
// run's dot product fits in 16 bits. Rounding can add 2 to a length, which scales must allow for.
constexpr int kReducedGroup = 32;
constexpr float kWeightRunLength = 200;
constexpr float kActivationRunLength = 163;
constexpr float kRunRounding = 2;
static_assert(kWeightRunLength * kActivationRunLength < 32700);
// A group of weights has a step of this plus its nibble. A block's 16 runs, each times the steps of
// its weights and its activations, add up to less than 2^31.
constexpr int kLeastReducedStep = 16;
constexpr int kMostActivationStep = 128;
static_assert((kLeastReducedStep + 15) * kMostActivationStep <= 1 << 12);
// Added before a step is rounded, so that it rounds up, by more than any error in a float.
constexpr float kStepUp = 0.51f;
// A block's widest group is put this far below the greatest step, so that it rounds up to that one.
constexpr float kStepRoom = 0.02f;
static_assert(kStepUp - kStepRoom < 0.5f);

static constexpr bool is_rotated(Packing packing) {
  return packing.scheme == Scheme::rotated || packing.scheme == Scheme::reduced;
}

// Neighbouring groups are in the two halves of a slot, so that one mask gives a pair.
static constexpr int nibble_shift(int group) { return group / 2 * 4 + group % 2 * 16; }

// Of a block of `size` weights, a multiple of 16. The first counts the scale.
static constexpr int header_slots(Packing packing, int size) {
  if (packing.scheme == Scheme::grouped) {
    return 1 + (size / packing.group * (1 + packing.offsets) + 1) / 2;
  }
  if (packing.scheme == Scheme::reduced) return 2;
  return packing.scheme == Scheme::rotated && packing.bits == 4 ? 3 : 1;
}
static constexpr int code_slots(Packing packing, int size) {
  const bool in_whole_groups = packing.bits == 4 || packing.scheme == Scheme::reduced;
  return (in_whole_groups ? (size + 31) / 32 * 32 : size) * packing.bits / 32;
}
static constexpr int block_slots(Packing packing, int size) {
  return header_slots(packing, size) + code_slots(packing, size);
}

// What a matrix takes as its input. Only a kernel set knows the layout of the last three.
enum class Operand { fixed, for_rotated_bytes, for_rotated_nibbles, for_reduced_bytes };
constexpr int kFixedBlockSlots = 1 + kBlock / 2;
// The most that a block of any operand takes beyond one slot for each two values.
constexpr int kSpareOperandSlots = 6;

static constexpr Operand operand_for(Packing packing) {
  if (packing.scheme == Scheme::reduced) return Operand::for_reduced_bytes;
  if (packing.scheme != Scheme::rotated) return Operand::fixed;
  return packing.bits == 8 ? Operand::for_rotated_bytes : Operand::for_rotated_nibbles;
}

}  // namespace partywall
