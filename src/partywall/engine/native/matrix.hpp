// A weight matrix in fixed point, packed in panels of kLanes outputs.
#pragma once

#include "kernels/kernels.hpp"

namespace partywall {

constexpr int blocks_of(int count, int size) { return (count + size - 1) / size; }
constexpr int padded(int count) { return blocks_of(count, kLanes) * kLanes; }
constexpr int slots_for(int count) { return padded(count) / 2 + blocks_of(count, kBlock); }

// A view: the model owns the words, which start as zeros and so pad the last panel.
struct Matrix {
  uint32_t* words = nullptr;
  int outputs = 0;
  int inputs = 0;

  int panel_count() const { return blocks_of(outputs, kLanes); }
  size_t panel_words() const { return size_t(slots_for(inputs)) * kLanes; }
  size_t word_count() const { return panel_count() * panel_words(); }
  Panels panels(int first, int count) const {
    return {words + first * panel_words(), count, slots_for(inputs)};
  }

  void set_row(int output, const float* slots);
  // Writes padded(inputs) floats.
  void get_row(int output, float* weights) const;
};

}  // namespace partywall
