// A weight matrix in fixed point, packed in panels of kLanes outputs.
#pragma once

#include "kernels/kernels.hpp"

namespace partywall {

constexpr int blocks_of(int count, int size) { return (count + size - 1) / size; }
constexpr int padded(int count) { return blocks_of(count, kLanes) * kLanes; }
constexpr int slots_for(int count) { return padded(count) / 2 + blocks_of(count, kBlock); }

// A view: Weights owns the words, which start as zeros and so pad the last panel.
struct Matrix {
  uint32_t* words = nullptr;
  int outputs = 0;
  int inputs = 0;
  bool bytes = false;
  float* bias = nullptr;  // [outputs], if it has one

  int slots() const { return slots_for(inputs) - (bytes ? padded(inputs) / 4 : 0); }
  int panel_count() const { return blocks_of(outputs, kLanes); }
  size_t panel_words() const { return size_t(slots()) * kLanes; }
  size_t word_count() const { return panel_count() * panel_words(); }
  Panels panels(int first, int count) const {
    return {words + first * panel_words(), count, slots(), bytes};
  }

  // Takes slots of 16-bit integers, which with `bytes` must each fit in one.
  void set_row(int output, const float* slots);
  // Writes padded(inputs) floats.
  void get_row(int output, float* weights) const;
};

}  // namespace partywall
