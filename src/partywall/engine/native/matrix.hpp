// A weight matrix, packed in bands of kBandOutputs outputs.
#pragma once

#include <algorithm>

#include "kernels/kernels.hpp"

namespace partywall {

constexpr int blocks_of(int count, int size) { return (count + size - 1) / size; }
constexpr int padded(int count) { return blocks_of(count, kLanes) * kLanes; }
// Enough for a row of any operand.
constexpr int slots_for(int count) {
  return padded(count) / 2 + kSpareOperandSlots * blocks_of(count, kBlock);
}

// Of a row of weights.
int packed_slots(Packing packing, int inputs);

// One row of a quantised file. A weight is its code times a scale plus an offset, and there is one
// of each of those for every kLanes codes.
struct QuantisedRow {
  const int8_t* codes;
  const float* scales;
  const float* offsets;
};

// A view: Weights owns the words, which start as zeros and so pad the last band.
struct Matrix {
  uint32_t* words = nullptr;
  int outputs = 0;
  int inputs = 0;
  Packing packing = {};
  int slots = packed_slots(packing, inputs);
  float* bias = nullptr;  // [outputs], if it has one

  Operand operand() const { return operand_for(packing); }
  int band_count() const { return blocks_of(outputs, kBandOutputs); }
  size_t band_words() const { return size_t(slots) * kBandOutputs; }
  size_t word_count() const { return band_count() * band_words(); }
  Band band(int index) const {
    const int panels = blocks_of(std::min(kBandOutputs, outputs - index * kBandOutputs), kLanes);
    return {words + index * band_words(), panels, slots, padded(inputs), packing};
  }

  // Unless it is grouped. This takes padded(inputs) floats, and may change them.
  void set_row(const Kernels& kernels, int output, float* weights);
  // If it is grouped. Throws std::invalid_argument if the row does not fit its packing.
  void set_row(int output, QuantisedRow row);
  // Writes padded(inputs) floats.
  void get_row(const Kernels& kernels, int output, float* weights) const;
};

}  // namespace partywall
