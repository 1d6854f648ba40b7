// A layer reads the residual stream and adds to it. It keeps nothing between steps but what it
// writes to the pages of the row's own sequence.
#pragma once

#include "step.hpp"

namespace partywall {

// Where a layer's block of state is, in each page or in one of its side pages.
struct StatePlace {
  size_t part;
  size_t offset;

  // Null if that page has no side pages.
  uint16_t* in_page(const BatchRow& token, int position) const {
    uint16_t* page = (*token.pages)[part][position / kLanes];
    return page ? page + offset : nullptr;
  }
};

// What a model's layers claim as they are built.
class LayerResources {
 public:
  LayerResources(Weights weights, const LinearSpec& embedding, size_t f16_per_page);

  StatePlace claim_state(size_t f16_count);
  StatePlace claim_side_state(size_t f16_count, int lookback, bool recurrent);
  int claims() const { return claims_; }
  // Returns where their rotations start in a step's RoPE table, which layers share.
  size_t claim_rope(const std::vector<double>& wanted);

  // Throws std::invalid_argument unless each is the hidden size.
  void require_hidden(std::initializer_list<int> sizes) const;

  Weights weights;
  const int hidden;
  const int vocabulary;
  const size_t f16_per_page;
  SideLayout side;
  std::vector<double> rope_frequencies;
  int layer_inputs = 0;  // floats in each row
  // Each key-value head's cache, by the name of its k_proj, for later layers that borrow it.
  std::map<std::string, std::vector<StatePlace>> caches;

 private:
  int claims_ = 0;
  size_t used_ = 0;
  size_t used_of_side_page_ = 0;
};

// The way from a layer's result into the residual stream.
class LayerOutput {
 public:
  LayerOutput(const Spec& layer, LayerResources& resources);

  // For `add_product`.
  Rows take_buffer(Arena& arena, int rows) const { return arena.take(norm_ ? rows : 0, hidden_); }
  // The result is the product of `in`, [row][matrix.inputs], and the matrix.
  void add_product(Step& step, Rows in, const Matrix& matrix, Rows buffer) const;

  // These two run in a task, and change `result`, [hidden]. The first adds it to nothing.
  void finish(const Step& step, float* result, int thread) const;
  void add(const Step& step, int row, float* result, int thread) const;

 private:
  const int hidden_;
  const std::optional<Norm> norm_;
  const float multiplier_;
};

class Layer {
 public:
  virtual ~Layer() = default;

  // Takes from the arena what `run` would.
  virtual void measure(Arena& arena, int rows, int threads) const = 0;

  // The last layer that keeps state must call Step::keep_only_logit_rows once it has written it:
  // from there on, a row that gives no logits has no use.
  virtual void run(Step& step, Arena arena, bool is_last_with_state) const = 0;

  // Zeroes what it wrote to the pages for one token.
  virtual void wipe(const Kernels&, const BatchRow&) const {}
};

Activation activation_of(const Spec& layer);

// One for each class of engine/layers.py. They throw std::invalid_argument if its sizes do not fit.
using MakeLayer = std::unique_ptr<Layer>(const Spec& spec, LayerResources& resources);
MakeLayer make_attention, make_gated_delta_net, make_gated_mlp, make_latent_attention,
    make_layer_input, make_layer_inputs, make_mixture_of_experts, make_rescale;

}  // namespace partywall
