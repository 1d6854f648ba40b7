#include "matrix.hpp"

#include <bit>
#include <cstring>
#include <initializer_list>

namespace partywall {
namespace {

constexpr uint32_t kLowBytes = 0x00ff00ff;

uint32_t bits_of(const float* slot) {
  uint32_t bits;
  std::memcpy(&bits, slot, sizeof bits);
  return bits;
}

uint32_t* first_word(const Matrix& matrix, int output) {
  return matrix.words + output / kLanes * matrix.panel_words() + output % kLanes;
}

}  // namespace

void Matrix::set_row(int output, const float* slots) {
  uint32_t* word = first_word(*this, output);
  for (int slot = 0, end = slots_for(inputs); slot < end; slot++, word += kLanes) {
    *word = bits_of(slots + slot);
    if (bytes && slot % kSlotsPerBlock != 0) {
      *word = (*word & kLowBytes) << 8 | (bits_of(slots + ++slot) & kLowBytes);
    }
  }
}

void Matrix::get_row(int output, float* weights) const {
  const uint32_t* word = first_word(*this, output);
  float scale = 0;
  for (int slot = 0; slot < slots_for(inputs); slot++, word += kLanes) {
    if (slot % kSlotsPerBlock == 0) {
      scale = std::bit_cast<float>(*word);
    } else if (bytes) {
      for (const int shift : {8, 24, 0, 16}) *weights++ = int8_t(*word >> shift) * scale;
      slot++;
    } else {
      for (const int shift : {0, 16}) *weights++ = int16_t(*word >> shift) * scale;
    }
  }
}

}  // namespace partywall
