#include "matrix.hpp"

#include <bit>
#include <cstring>

namespace partywall {
namespace {

uint32_t* first_word(const Matrix& matrix, int output) {
  return matrix.words + output / kLanes * matrix.panel_words() + output % kLanes;
}

}  // namespace

void Matrix::set_row(int output, const float* slots) {
  uint32_t* word = first_word(*this, output);
  for (int slot = 0, end = slots_for(inputs); slot < end; slot++) {
    std::memcpy(word + slot * kLanes, slots + slot, sizeof *word);
  }
}

void Matrix::get_row(int output, float* weights) const {
  const uint32_t* word = first_word(*this, output);
  float scale = 0;
  for (int slot = 0; slot < slots_for(inputs); slot++, word += kLanes) {
    if (slot % kSlotsPerBlock == 0) {
      scale = std::bit_cast<float>(*word);
    } else {
      *weights++ = int16_t(*word) * scale;
      *weights++ = int16_t(*word >> 16) * scale;
    }
  }
}

}  // namespace partywall
