#include "matrix.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "spec.hpp"

namespace partywall {
namespace {

constexpr uint32_t kLowBytes = 0x00ff00ff;
// Steps that are tried, up to the one that would just span a group. Clipping its ends often pays.
constexpr int kStepsTried = 3;

// One block of one row, whose slots are a band's width apart.
struct RowBlock {
  uint32_t* words;
  int first;  // input
  int size;
  Packing packing;

  uint32_t& operator[](int slot) const { return words[size_t(slot) * kBandOutputs]; }
  uint32_t& codes(int slot) const { return (*this)[header_slots(packing, size) + slot]; }
};

template <class Work>
void for_each_block(const Matrix& matrix, int output, const Work& work) {
  uint32_t* words =
      matrix.words + output / kBandOutputs * matrix.band_words() + output % kBandOutputs;
  for (int first = 0; first < matrix.inputs; first += kBlock) {
    work(RowBlock{words, first, std::min(kBlock, padded(matrix.inputs) - first), matrix.packing});
    words += block_slots(matrix.packing, kBlock) * kBandOutputs;
  }
}

int nearest(float value) { return int(value + 0x1.8p23f - 0x1.8p23f); }

void pack_fixed(const Kernels& kernels, RowBlock block, const float* weights) {
  const Scaling scaling = block.packing.bits == 8 ? Scaling::byte_weight : Scaling::weight;
  std::array<float, kFixedBlockSlots> written{};
  kernels.to_fixed_point(weights, block.size, scaling, written.data());
  const auto slots = std::bit_cast<std::array<uint32_t, kFixedBlockSlots>>(written);
  block[0] = slots[0];
  for (int slot = 1; slot <= code_slots(block.packing, block.size); slot++) {
    if (block.packing.bits == 16) {
      block[slot] = slots[slot];
    } else {
      block[slot] = (slots[2 * slot - 1] & kLowBytes) << 8 | (slots[2 * slot] & kLowBytes);
    }
  }
}

struct Grid {
  int step;
  int base;
};

// The one with the least squared error, among those whose codes all stay within a byte.
Grid best_grid(const Kernels& kernels, const float* values, int count) {
  const auto [least, most] = std::minmax_element(values, values + count);
  const float span = *most - std::min<float>(*least, 15 * kBaseUnit);
  const int widest = std::clamp(int(span / 15) + 1, kLeastStep + kStepsTried - 1, kLeastStep + 15);
  Grid best{};
  float least_error = INFINITY;
  for (int step = widest - kStepsTried + 1; step <= widest; step++) {
    float errors[kLanes];
    kernels.grid_errors(values, count, step, errors);
    const float* found =
        std::min_element(errors, errors + std::min(kLanes, (255 - 15 * step) / kBaseUnit + 1));
    if (*found < least_error) {
      least_error = *found;
      best = {step, int(found - errors) * kBaseUnit};
    }
  }
  return best;
}

void pack_rotated(const Kernels& kernels, RowBlock block, float* weights) {
  int32_t magnitude = 0;
  for (int i = 0; i < block.size; i++) {
    magnitude = std::max(magnitude, std::bit_cast<int32_t>(weights[i]) & 0x7fffffff);
  }
  const float scale = (std::bit_cast<float>(magnitude) + 0x1p-50f) / 127;
  block[0] = std::bit_cast<uint32_t>(magnitude ? scale : 0.0f);
  for (int i = 0; i < block.size; i++) weights[i] = weights[i] / scale + kByteZero;

  uint8_t bytes[kBlock] = {};
  uint32_t quads[kBlock / 4];
  if (block.packing.bits == 8) {
    for (int i = 0; i < block.size; i++) bytes[i] = nearest(weights[i]);
    std::memcpy(quads, bytes, kBlock);
    for (int slot = 0; slot < block.size / 4; slot++) block[1 + slot] = quads[slot];
    return;
  }
  block[1] = block[2] = 0;
  for (int first = 0; first < block.size; first += kNibbleGroup) {
    const int count = std::min(kNibbleGroup, block.size - first);
    const Grid grid = best_grid(kernels, weights + first, count);
    const int shift = nibble_shift(first / kNibbleGroup);
    block[1] |= uint32_t(grid.step - kLeastStep) << shift;
    block[2] |= uint32_t(grid.base / kBaseUnit) << shift;
    for (int i = first; i < first + count; i++) {
      bytes[i] = std::clamp(nearest((weights[i] - grid.base) / grid.step), 0, 15);
    }
  }
  std::memcpy(quads, bytes, kBlock);
  for (int slot = 0; slot < code_slots(block.packing, block.size); slot++) {
    block[3 + slot] = quads[2 * slot] | quads[2 * slot + 1] << 4;
  }
}

// The least scale that keeps each weight of a group within a byte, and each run within its length.
float reduced_scale(const float* weights, int count) {
  float largest = 0;
  float squares[2] = {};
  for (int i = 0; i < count; i++) {
    largest = std::max(largest, std::abs(weights[i]));
    squares[i / 2 % 2] += weights[i] * weights[i];
  }
  // The small term stands in for squares that underflow, and for a group of zeros.
  const float length = std::sqrt(std::max(squares[0], squares[1]) + 0x1p-100f);
  return std::max(largest / 127, length / (kWeightRunLength - kRunRounding));
}

void pack_reduced(RowBlock block, const float* weights) {
  const auto size_of = [&](int first) { return std::min(kReducedGroup, block.size - first); };
  float scales[kBlock / kReducedGroup] = {};
  for (int first = 0; first < block.size; first += kReducedGroup) {
    scales[first / kReducedGroup] = reduced_scale(weights + first, size_of(first));
  }
  const float unit = std::ranges::max(scales) / (kLeastReducedStep + 15 - kStepRoom);
  block[0] = std::bit_cast<uint32_t>(unit);
  block[1] = 0;
  for (int first = 0; first < block.size; first += kReducedGroup) {
    const int group = first / kReducedGroup;
    const int step = std::max(kLeastReducedStep, nearest(scales[group] / unit + kStepUp));
    block[1] |= uint32_t(step - kLeastReducedStep) << nibble_shift(group);
    std::array<uint8_t, kReducedGroup> bytes;
    bytes.fill(kByteZero);
    for (int i = 0, size = size_of(first); i < size; i++) {
      bytes[i] += nearest(weights[first + i] / (step * unit));
    }
    int slot = first / 4;
    for (const uint32_t quad : std::bit_cast<std::array<uint32_t, kReducedGroup / 4>>(bytes)) {
      block.codes(slot++) = quad;
    }
  }
}

// Where a grouped code is in its slot.
int grouped_shift(int index, int bits) {
  return index % 2 * 16 + 16 - bits - index % (32 / bits) / 2 * bits;
}

// The finest that keeps every number within 16 bits, and the block within kWeightLength.
float grouped_scale(RowBlock block, QuantisedRow row) {
  const double most_code = 1 << (block.packing.bits - 1);
  double squares = 0;
  double largest = 0;
  for (int first = block.first; first < block.first + block.size; first += kLanes) {
    int sum = 0;
    int sum_of_squares = 0;
    for (int i = first; i < first + kLanes; i++) {
      sum += row.codes[i];
      sum_of_squares += row.codes[i] * row.codes[i];
    }
    const double scale = row.scales[first / kLanes];
    const double offset = row.offsets[first / kLanes];
    squares += scale * (scale * sum_of_squares + 2 * offset * sum) + kLanes * offset * offset;
    largest = std::max(largest, std::abs(scale) * most_code + std::abs(offset));
  }
  // With room for rounding.
  const double length = std::sqrt(std::max(squares, 0.0));
  return float(std::max({length / (kWeightLength - 400), largest / 32700, 0x1p-100}));
}

template <int Bits>
void pack_grouped(RowBlock block, QuantisedRow row) {
  const Packing packing = block.packing;
  const float unit = grouped_scale(block, row);
  for (int slot = 1; slot < header_slots(packing, block.size); slot++) block[slot] = 0;
  block[0] = std::bit_cast<uint32_t>(unit);
  int entry = 0;
  const auto add_entry = [&](float value) {
    block[1 + entry / 2] |= uint32_t(uint16_t(nearest(value / unit))) << entry % 2 * 16;
    entry++;
  };
  for (int first = block.first; first < block.first + block.size; first += packing.group) {
    const int at = first / kLanes;
    const int last = (first + packing.group - 1) / kLanes;
    require(row.scales[at] == row.scales[last] && row.offsets[at] == row.offsets[last] &&
                (packing.offsets || row.offsets[at] == 0),
            "its groups are not those of its type");
    add_entry(row.scales[at] * (1 << (Bits - 1)));
    if (packing.offsets) add_entry(row.offsets[at]);
  }
  constexpr int kCodes = 32 / Bits;
  uint32_t* word = &block.codes(0);
  for (int first = block.first; first < block.first + block.size;
       first += kCodes, word += kBandOutputs) {
    uint32_t slot = 0;
    for (int i = 0; i < kCodes; i++) {
      slot |= uint32_t(row.codes[first + i] & ((1 << Bits) - 1)) << grouped_shift(i, Bits);
    }
    *word = slot;
  }
}

// The integer that a product multiplies by.
int integer_at(RowBlock block, int index) {
  const Packing packing = block.packing;
  const uint32_t slot = block.codes(index * packing.bits / 32);
  const int byte = uint8_t(slot >> index % 4 * 8) - kByteZero;
  if (packing.scheme == Scheme::reduced) {
    return byte * (int(block[1] >> nibble_shift(index / kReducedGroup) & 15) + kLeastReducedStep);
  }
  if (packing.scheme == Scheme::rotated) {
    if (packing.bits == 8) return byte;
    const int shift = nibble_shift(index / kNibbleGroup);
    const int code = slot >> (index % 4 * 8 + index % 8 / 4 * 4) & 15;
    const int step = (block[1] >> shift & 15) + kLeastStep;
    return code * step + int(block[2] >> shift & 15) * kBaseUnit - kByteZero;
  }
  const int spare = 16 - packing.bits;
  const int code = int16_t(slot >> grouped_shift(index, packing.bits) << spare) >> spare;
  if (packing.scheme == Scheme::fixed) return code;
  const int entry = index / packing.group * (1 + packing.offsets);
  const uint32_t both = block[1 + entry / 2] >> entry % 2 * 16;
  const int product = (code * (1 << spare) * int16_t(both) + 0x4000) >> 15;
  return product + (packing.offsets ? int16_t(both >> 16) : 0);
}

}  // namespace

int packed_slots(Packing packing, int inputs) {
  const int rest = padded(inputs) % kBlock;
  return padded(inputs) / kBlock * block_slots(packing, kBlock) +
         (rest ? block_slots(packing, rest) : 0);
}

void Matrix::set_row(const Kernels& kernels, int output, float* weights) {
  const bool rotated = is_rotated(packing);
  if (rotated) kernels.rotate(weights, inputs, weights);
  for_each_block(*this, output, [&](RowBlock block) {
    if (packing.scheme == Scheme::reduced) return pack_reduced(block, weights + block.first);
    if (rotated) return pack_rotated(kernels, block, weights + block.first);
    pack_fixed(kernels, block, weights + block.first);
  });
}

void Matrix::set_row(int output, QuantisedRow row) {
  const auto pack = packing.bits == 4 ? pack_grouped<4> : pack_grouped<8>;
  for_each_block(*this, output, [&](RowBlock block) { pack(block, row); });
}

void Matrix::get_row(const Kernels& kernels, int output, float* weights) const {
  for_each_block(*this, output, [&](RowBlock block) {
    const float scale = std::bit_cast<float>(block[0]);
    for (int i = 0; i < block.size; i++) weights[block.first + i] = integer_at(block, i) * scale;
  });
  if (!is_rotated(packing)) return;
  kernels.rotate(weights, inputs, weights);
  std::fill(weights + inputs, weights + padded(inputs), 0.0f);
}

}  // namespace partywall
