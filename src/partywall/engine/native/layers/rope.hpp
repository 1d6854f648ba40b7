// Rotates the first elements of a head by its token's position.
#pragma once

#include "layers/layer.hpp"

namespace partywall {

class Rope {
 public:
  Rope(const Spec& spec, int head_size, LayerResources& resources)
      : head_size_(head_size),
        pairs_(int(spec["frequencies"].items.size())),
        multiplier_(spec["multiplier"].real()),
        interleaved_(spec["interleaved"].flag()) {
    require(2 * pairs_ <= head_size, "RoPE does not fit a head");
    std::vector<double> frequencies;
    for (const Spec& pair : spec["frequencies"].items) frequencies.push_back(pair.number);
    first_pair_ = resources.claim_rope(frequencies);
  }

  // Writes the head, times `scale`. Interleaved pairs come out apart, in queries and keys alike.
  void apply(const Step& step, int row, const float* in, float scale, float* __restrict out) const {
    const float* cosines = step.cosines(row) + first_pair_;
    const float* sines = step.sines(row) + first_pair_;
    const auto rotate = [&, pairs = pairs_, by = scale * multiplier_](int i, float x, float y) {
      out[i] = (x * cosines[i] - y * sines[i]) * by;
      out[pairs + i] = (y * cosines[i] + x * sines[i]) * by;
    };
    if (interleaved_) {
      for (int i = 0; i < pairs_; i++) rotate(i, in[2 * i], in[2 * i + 1]);
    } else {
      for (int i = 0; i < pairs_; i++) rotate(i, in[i], in[pairs_ + i]);
    }
    for (int i = 2 * pairs_; i < head_size_; i++) out[i] = in[i] * scale;
  }

 private:
  const int head_size_;
  const int pairs_;
  const float multiplier_;
  const bool interleaved_;
  size_t first_pair_;
};

}  // namespace partywall
