// Products with weights. A block's dot product is an exact integer, whichever instructions find it,
// so only the order in which blocks are added matters, and that is fixed.
#pragma once

#include "kernels/quantise.hpp"
#include "kernels/tiles.hpp"

namespace partywall {
namespace {

constexpr size_t kSlotBytes = kBandOutputs * sizeof(uint32_t);

// What to fetch from memory while a tile is computed: so many bytes for each slot that it uses.
struct Lookahead {
  uintptr_t from;
  size_t pace;
};

// One block of some panels, and of the rows that they multiply.
struct Block {
  const uint32_t* words;
  Rows in;
  int size;
  Packing packing;
  Lookahead ahead;

  PARTYWALL_INLINE Words weights(size_t slot, int panel, int lane) const {
    return load<Words>(words + slot * kBandOutputs + panel * kLanes + lane);
  }
  // These two are for Tile::update.
  PARTYWALL_INLINE auto inputs(size_t slot) const {
    return [=, this](int row) { return Words{} + load<uint32_t>(from_row(in, row).data + slot); };
  }
  template <class Unpack>
  PARTYWALL_INLINE auto unpacked(size_t slot, Unpack unpack) const {
    // The slot is loaded again for each part, since there is no register to keep it in.
    if (kAccumulators < 16) asm volatile("" ::: "memory");
    return [=, this](int panel, int lane) { return unpack(weights(slot, panel, lane)); };
  }
  PARTYWALL_INLINE void prefetch(size_t slot, int panels) const {
    PARTYWALL_UNROLL
    for (int p = 0; p < panels; p++) {
      __builtin_prefetch(
          reinterpret_cast<void*>(ahead.from + slot * ahead.pace + p * (ahead.pace / 4)));
    }
  }
};

constexpr auto kWhole = [](Words slot) { return slot; };
constexpr auto kLowNibbles = [](Words slot) { return slot & 0x0f0f0f0fu; };
constexpr auto kHighNibbles = [](Words slot) { return slot >> 4 & 0x0f0f0f0fu; };
constexpr auto kBytes = [](Words slot) {
  return kWeightBytesAreSigned ? slot ^ 0x80808080u : slot;
};

// Each of these six finds one block's dot products, for one kind of packing.

template <int Bits>
struct FixedDots {
  static constexpr int kInputSlots = kFixedBlockSlots;

  static constexpr int slots(int size) { return block_slots({Scheme::fixed, Bits}, size); }

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    block.prefetch(0, Dots::kPanels);
    for (size_t slot = 1, end = block.size * Bits / 32; slot <= end; slot++) {
      block.prefetch(slot, Dots::kPanels);
      if constexpr (Bits == 16) {
        dots.update(block.inputs(slot), block.unpacked(slot, kWhole), add_pairs);
      } else {
        const auto high = [](Words bytes) { return Words(Shorts(bytes) >> 8); };
        const auto low = [](Words bytes) { return Words(Shorts(bytes << 8) >> 8); };
        dots.update(block.inputs(2 * slot - 1), block.unpacked(slot, high), add_pairs);
        dots.update(block.inputs(2 * slot), block.unpacked(slot, low), add_pairs);
      }
    }
  }
};

// With `ForNibbles`, the weights are nibbles that have been expanded.
template <bool ForNibbles>
struct RotatedByteDots {
  using Input = ByteOperand<ForNibbles>;
  static constexpr int kInputSlots = Input::kSlots;

  static constexpr int slots(int size) { return block_slots({Scheme::rotated, 8}, size); }

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    constexpr int kFirst = Input::kHeader;
    block.prefetch(0, Dots::kPanels);
    if (!(kHasQuads && kWeightBytesAreSigned)) dots.fill(block.inputs(1));
#pragma GCC unroll 2
    for (size_t slot = 0, end = block.size / 4; slot < end; slot++) {
      block.prefetch(1 + slot, Dots::kPanels);
      if constexpr (kHasQuads) {
        dots.update(block.inputs(kFirst + slot), block.unpacked(1 + slot, kBytes), add_quads);
      } else {
        const auto low = [](Words bytes) { return bytes & 0x00ff00ffu; };
        const auto high = [](Words bytes) { return Words(Halves(bytes) >> 8); };
        dots.update(block.inputs(kFirst + 2 * slot), block.unpacked(1 + slot, low), add_pairs);
        dots.update(block.inputs(kFirst + 2 * slot + 1), block.unpacked(1 + slot, high), add_pairs);
      }
    }
  }
};

// A group's products are added in 16 bits. Those sums wrap on the way, and end within range.
struct ReducedByteDots {
  static constexpr int kInputSlots = ReducedOperand::kSlots;

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    for (int slot = 0; slot < 2; slot++) block.prefetch(slot, Dots::kPanels);
    for (size_t group = 0; int(group) * kReducedGroup < block.size; group++) {
      const size_t input = 1 + group * ReducedOperand::kGroupSlots;
      Dots part{};
      if (!kWeightBytesAreSigned) part.fill(block.inputs(input + 1));
      PARTYWALL_UNROLL
      for (size_t i = 0; i < kReducedGroup / 4; i++) {
        const size_t slot = 2 + group * (kReducedGroup / 4) + i;
        block.prefetch(slot, Dots::kPanels);
        part.update(block.inputs(input + 2 + i), block.unpacked(slot, kBytes), add_bytes);
      }
      dots.merge(part, [&](Words sum, Words more, int row, int panel, int lane) {
        const Words nibble = block.weights(1, panel, lane) >> nibble_shift(group) & 15;
        const Halves step = Halves(for_each_sum(nibble + kLeastReducedStep));
        return add_scaled(more, Words(step * Halves(block.inputs(input)(row))), sum);
      });
    }
  }
};

// The codes are multiplied as they are. Steps and bases come in once for each group.
struct RotatedNibbleDots {
  using Input = ByteOperand<true>;
  static constexpr int kInputSlots = Input::kSlots;

  static PARTYWALL_INLINE Words steps(const Block& block, int group, int panel, int lane) {
    return (block.weights(1, panel, lane) >> nibble_shift(group) & 15) + kLeastStep;
  }

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    for (int slot = 0; slot < 3; slot++) block.prefetch(slot, Dots::kPanels);
    dots.fill(block.inputs(1));
    for (int pair = 0; pair < kBlock / kNibbleGroup / 2; pair++) {
      const auto bases = [&](Words nibbles) { return nibbles >> 4 * pair & 0x000f000fu; };
      dots.update(block.inputs(2 + pair), block.unpacked(2, bases), add_pairs);
    }
    for (int group = 0; group * kNibbleGroup < block.size; group++) {
      Dots part{};
      for (size_t slot = 4 * group, end = slot + 4; slot < end; slot++) {
        const size_t input = Input::kHeader + 2 * slot;
        block.prefetch(3 + slot, Dots::kPanels);
        // Or GCC issues a group's prefetches in one burst, which stalls the arithmetic.
        asm volatile("");
        part.update(block.inputs(input), block.unpacked(3 + slot, kLowNibbles), add_bytes);
        part.update(block.inputs(input + 1), block.unpacked(3 + slot, kHighNibbles), add_bytes);
      }
      dots.merge(part, [&](Words sum, Words more, int, int panel, int lane) {
        return add_scaled(more, for_each_sum(steps(block, group, panel, lane)), sum);
      });
    }
  }

  // To the bytes that they stand for.
  static void expand(const Block& block, int panel, uint32_t* out) {
    for (int group = 0; group * kNibbleGroup < block.size; group++) {
      for (int lane = 0; lane < kLanes; lane += kWidth) {
        const Halves step = Halves(in_both_halves(steps(block, group, panel, lane)));
        const Words nibble = block.weights(2, panel, lane) >> nibble_shift(group) & 15;
        const Halves base = Halves(in_both_halves(nibble)) * uint16_t(0x0101 * kBaseUnit);
        PARTYWALL_UNROLL
        for (int slot = 4 * group; slot < 4 * group + 4; slot++) {
          const Words codes = block.weights(3 + slot, panel, lane);
          store(out + 2 * slot * kBandOutputs + lane, Halves(kLowNibbles(codes)) * step + base);
          store(out + (2 * slot + 1) * kBandOutputs + lane,
                Halves(kHighNibbles(codes)) * step + base);
        }
      }
    }
  }
};

// The same, after `expand` has taken every nibble out of its word. It is for sets without
// add_quads, which could not multiply the whole bytes that the nibbles stand for.
struct SpreadNibbleDots {
  using Input = ByteOperand<true>;
  static constexpr int kInputSlots = Input::kSlots;
  // After the scale come pairs of bases, steps, and then a byte for each code.
  static constexpr int kPairs = kBlock / kNibbleGroup / 2;
  static constexpr int kHeader = 1 + 3 * kPairs;
  static constexpr int kGroupSlots = kNibbleGroup / 4;

  static constexpr int slots(int size) {
    return kHeader + (size + kNibbleGroup - 1) / kNibbleGroup * kGroupSlots;
  }

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    dots.fill(block.inputs(1));
    for (int pair = 0; 2 * pair * kNibbleGroup < block.size; pair++) {
      dots.update(block.inputs(2 + pair), block.unpacked(1 + pair, kWhole), add_pairs);
    }
    for (size_t group = 0; int(group) * kNibbleGroup < block.size; group++) {
      Dots part{};
      PARTYWALL_UNROLL
      for (size_t i = 0; i < kGroupSlots; i++) {
        const size_t slot = group * kGroupSlots + i;
        if (i % 2 == 0) block.prefetch(slot, Dots::kPanels);
        part.update(block.inputs(Input::kHeader + slot), block.unpacked(kHeader + slot, kWhole),
                    add_bytes);
      }
      dots.merge(part, [&](Words sum, Words more, int, int panel, int lane) {
        return add_scaled(more, block.weights(1 + kPairs + group, panel, lane), sum);
      });
    }
  }

  static void expand(const Block& block, int panel, uint32_t* out) {
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const auto put = [&](int slot, Words words) {
        store(out + (slot - 1) * kBandOutputs + lane, words);
      };
      for (int pair = 0; pair < kPairs; pair++) {
        put(1 + pair, block.weights(2, panel, lane) >> 4 * pair & 0x000f000fu);
      }
      for (int group = 0; group * kNibbleGroup < block.size; group++) {
        put(1 + kPairs + group, for_each_sum(RotatedNibbleDots::steps(block, group, panel, lane)));
        PARTYWALL_UNROLL
        for (int slot = 4 * group; slot < 4 * group + 4; slot++) {
          const Words codes = block.weights(3 + slot, panel, lane);
          put(kHeader + 2 * slot, kLowNibbles(codes));
          put(kHeader + 2 * slot + 1, kHighNibbles(codes));
        }
      }
    }
  }
};

template <int Bits>
struct GroupedDots {
  static constexpr int kInputSlots = kFixedBlockSlots;

  // Calls use(slot of inputs, pairs(panel, lane)) for each pair of 16-bit weights.
  template <int PanelCount, class Use>
  static PARTYWALL_INLINE void for_each_pair(const Block& block, Use use) {
    constexpr int kParts = 16 / Bits;
    const Packing packing = block.packing;
    const size_t header = header_slots(packing, block.size);
    const size_t group_slots = packing.group * Bits / 32;
    for (size_t slot = 0; slot < header && PanelCount > 1; slot++) block.prefetch(slot, PanelCount);
    for (size_t group = 0, slot = 0, end = block.size * Bits / 32; slot < end; group++) {
      Shorts scales[PanelCount][kVectorsPerPanel], offsets[PanelCount][kVectorsPerPanel];
      const size_t entry = packing.offsets ? 2 * group : group;
      PARTYWALL_UNROLL
      for (int p = 0; p < PanelCount; p++) {
        PARTYWALL_UNROLL
        for (int v = 0; v < kVectorsPerPanel; v++) {
          const Words both = block.weights(1 + entry / 2, p, v * kWidth);
          scales[p][v] = Shorts(in_both_halves(both >> int(entry % 2 * 16) & 0xffff));
          offsets[p][v] = packing.offsets ? Shorts(in_both_halves(both >> 16)) : Shorts{};
        }
      }
      for (const size_t stop = slot + group_slots; slot < stop; slot++) {
        if (PanelCount > 1) block.prefetch(header + slot, PanelCount);
        PARTYWALL_UNROLL
        for (int part = 0; part < kParts; part++) {
          use(kParts * slot + part, [&](int p, int lane) {
            const Halves codes = Halves(block.weights(header + slot, p, lane)) << Bits * part;
            const Shorts top = Shorts(codes & uint16_t(0xffff << (16 - Bits)));
            const int v = lane / kWidth;
            return Words(Halves(rounded_product(top, scales[p][v])) + Halves(offsets[p][v]));
          });
        }
      }
    }
  }

  template <class Dots>
  static PARTYWALL_INLINE void find(Dots& dots, const Block& block) {
    for_each_pair<Dots::kPanels>(block, [&](size_t slot, auto pairs) {
      dots.update(block.inputs(1 + slot), pairs, add_pairs);
    });
  }

  // To the 16-bit integers that they stand for.
  static void expand(Block block, int panel, uint32_t* out) {
    block.words += panel * kLanes;
    for_each_pair<1>(block, [&](size_t slot, auto pairs) {
      PARTYWALL_UNROLL
      for (int lane = 0; lane < kLanes; lane += kWidth) {
        store(out + slot * kBandOutputs + lane, pairs(0, lane));
      }
    });
  }
};

// Calls work(block, whether it is the first) for each block of the panels from `panel` on.
template <class Dots, class Work>
PARTYWALL_INLINE void for_each_block(Rows in, const Band& weights, int panel, Lookahead ahead,
                                     Work work) {
  const size_t slots = block_slots(weights.packing, kBlock);
  const uint32_t* words = weights.words + panel * kLanes;
  ahead.from += panel * (ahead.pace / 4);
  for (int left = weights.inputs; left > 0; left -= kBlock) {
    work(Block{words, in, smaller(kBlock, left), weights.packing, ahead}, left == weights.inputs);
    words += slots * kBandOutputs;
    ahead.from += slots * ahead.pace;
    in.data += Dots::kInputSlots;
  }
}

template <class Dots>
struct WeightProduct {
  Band weights;
  Lookahead ahead;
  bool goes_on = false;  // whether each sum starts from the value that is in `out`

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    for_each_block<Dots>(in, weights, panel, ahead, [&](const Block block, bool first) {
      const bool adds = goes_on || !first;
      Tile<Words, RowCount, PanelCount> dots{};
      Dots::find(dots, block);
      dots.each(out, [&](Words dot, float* at, int r, int p, int lane) {
        const Floats scale = *from_row(block.in, r).data * Floats(block.weights(0, p, lane));
        const Floats term = __builtin_convertvector(Ints(dot), Floats) * scale;
        store(at, adds ? load(at) + term : term);
      });
    });
  }
};

// For a single pass over a band.
Lookahead just_ahead_of(const Band& weights) {
  return {uintptr_t(weights.words) + 24 * kSlotBytes, kSlotBytes};
}

// Each row of tiles fetches an equal part of the next weights, so memory never waits for
// arithmetic.
template <class Dots>
void multiply_fetching(Rows in, int rows, WeightProduct<Dots> product, const uint32_t* next,
                       int next_slots, Rows out) {
  const size_t bytes = next_slots * kSlotBytes / row_tiles(rows);
  product.ahead = {uintptr_t(next), (bytes + product.weights.slots - 1) / product.weights.slots};
  for_each_row_tile(rows, [&](int row, int height) {
    tile_row<kTileRows>(from_row(in, row), height, product, product.weights.panels,
                        from_row(out, row));
    product.ahead.from += bytes;
  });
}

template <class Dots>
void multiply_packed(Rows in, int rows, Band weights, Rows out) {
  const WeightProduct<Dots> product{weights, just_ahead_of(weights)};
  // Two bands must fit in the second cache, beside the inputs.
  if (rows <= kTileRows || weights.slots * kSlotBytes > 150'000) {
    return multiply(in, rows, product, weights.panels, out);
  }
  const uint32_t* next = weights.words + weights.slots * kBandOutputs;
  multiply_fetching(in, rows, product, next, weights.slots, out);
}

// Unpacks each block once, for all the rows. Only weights pass through the stack.
template <class Packed, class Expanded>
void multiply_expanded(Rows in, int rows, Band weights, Rows out) {
  alignas(64) uint32_t words[Expanded::slots(kBlock) * kBandOutputs];
  for_each_block<Packed>(in, weights, 0, {}, [&](const Block block, bool first) {
    __builtin_memcpy(words, block.words, kSlotBytes);
    for (int p = 0; p < weights.panels; p++)
      Packed::expand(block, p, words + kBandOutputs + p * kLanes);
    const Band expanded{words, weights.panels, Expanded::slots(block.size), block.size, {}};
    // After a short last block, the whole of the next band's first must already be on its way.
    const int slots = block_slots(weights.packing, block.size);
    const uint32_t* next = block.words + block_slots(weights.packing, kBlock) * kBandOutputs;
    multiply_fetching(block.in, rows, WeightProduct<Expanded>{expanded, {}, !first}, next, slots,
                      out);
  });
}

template <int Bits>
void multiply_grouped(Rows in, int rows, Band weights, Rows out) {
  using Dots = GroupedDots<Bits>;
  if (rows > 1) return multiply_expanded<Dots, FixedDots<16>>(in, rows, weights, out);
  tile_row<1>(in, rows, WeightProduct<Dots>{weights, just_ahead_of(weights)}, weights.panels, out);
}

void multiply_nibbles(Rows in, int rows, Band weights, Rows out) {
  // With fewer rows than this, expanding costs more than it saves.
  constexpr int kFewRows = (kHasQuads ? 2 : 3) * kTileRows;
  if (rows <= kFewRows) return multiply_packed<RotatedNibbleDots>(in, rows, weights, out);
  if constexpr (kHasQuads) {
    multiply_expanded<RotatedNibbleDots, RotatedByteDots<true>>(in, rows, weights, out);
  } else {
    multiply_expanded<SpreadNibbleDots, SpreadNibbleDots>(in, rows, weights, out);
  }
}

void matmul(Rows in, int rows, Band weights, Rows out) {
  const int bits = weights.packing.bits;
  switch (weights.packing.scheme) {
    case Scheme::fixed:
      if (bits == 8) return multiply_packed<FixedDots<8>>(in, rows, weights, out);
      return multiply_packed<FixedDots<16>>(in, rows, weights, out);
    case Scheme::rotated:
      if (bits == 4) return multiply_nibbles(in, rows, weights, out);
      return multiply_packed<RotatedByteDots<false>>(in, rows, weights, out);
    case Scheme::reduced: return multiply_packed<ReducedByteDots>(in, rows, weights, out);
    case Scheme::grouped:
      if (bits == 4) return multiply_grouped<4>(in, rows, weights, out);
      return multiply_grouped<8>(in, rows, weights, out);
  }
}

}  // namespace
}  // namespace partywall
