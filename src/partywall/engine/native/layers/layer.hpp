// A layer reads the residual stream and adds to it. It keeps nothing between steps but what it
// writes to the pages of the row's own sequence.
#pragma once

#include "step.hpp"

namespace partywall {

// What a model's layers claim as they are built.
struct LayerResources {
  Weights weights;
  int hidden;
  size_t f16_per_page = 0;
  std::vector<double> rope_frequencies = {};

  // Sets aside part of every page, and returns where that starts.
  size_t claim_state(size_t f16_count) {
    f16_per_page += f16_count;
    return f16_per_page - f16_count;
  }

  // Returns where their rotations start in a step's RoPE table, which layers share.
  size_t claim_rope(const std::vector<double>& wanted) {
    const size_t first =
        std::ranges::search(rope_frequencies, wanted).begin() - rope_frequencies.begin();
    if (first == rope_frequencies.size()) {
      rope_frequencies.insert(rope_frequencies.end(), wanted.begin(), wanted.end());
    }
    return first;
  }
};

class Layer {
 public:
  virtual ~Layer() = default;

  // Floats that `run` takes from its arena.
  virtual size_t scratch_size(int rows, int threads) const = 0;

  // The last layer that keeps state must call Step::keep_only_logit_rows once it has written it:
  // from there on, a row that gives no logits has no use.
  virtual void run(Step& step, Arena arena, bool is_last_with_state) const = 0;
};

// One for each kind of LayerSpec. They throw std::invalid_argument if its sizes do not fit.
std::unique_ptr<Layer> make_layer(const AttentionSpec& spec, LayerResources& resources);
std::unique_ptr<Layer> make_layer(const GatedMlpSpec& spec, LayerResources& resources);

}  // namespace partywall
