// Model runs a ModelSpec: the embedding, each layer in turn, and the logits. It knows no family,
// and holds no tenant data.
#pragma once

#include <functional>

#include "layers/layer.hpp"

namespace partywall {

using LayerFactory = std::function<std::unique_ptr<Layer>(const Spec&, LayerResources&)>;

// Builds a layer of whichever kind is declared.
std::unique_ptr<Layer> make_layer(const Spec& spec, LayerResources& resources);

class Model {
 public:
  // Throws std::invalid_argument if the spec's sizes do not fit together.
  Model(const Spec& spec, size_t f16_per_page, const Kernels& kernels, const Spec& packings,
        const LayerFactory& make = make_layer);

  Weights& weights() { return resources_.weights; }
  int vocabulary() const { return lm_head_->outputs; }
  size_t f16_per_page() const { return resources_.f16_per_page; }
  const SideLayout& side_layout() const { return resources_.side; }

  // Floats of scratch that a step over `rows` tokens needs.
  size_t scratch_size(int rows, int threads) const;

  // Appends each segment's tokens to its pages, and writes the wanted logits, [row][vocabulary],
  // in order. Nothing is read from `scratch` that this step has not written. Throws, before it
  // writes anything, Violation or std::invalid_argument.
  void step(ThreadPool& threads, const PageTable& table, const std::vector<Segment>& segments,
            std::span<float> scratch, std::span<float> logits) const;

  // Wipes each segment's tokens, which are the last that were written. Throws as `step` does.
  void roll_back(const PageTable& table, const std::vector<Segment>& segments) const;

  const Kernels& kernels;

 private:
  StepBuffers take_buffers(Arena& arena, int rows, int threads) const;
  std::vector<BatchRow> tokens_of(const std::vector<Segment>& segments,
                                  const std::vector<PageAddresses>& pages) const;
  void embed(Step& step) const;
  void write_logits(Step& step, Rows logits) const;

  LayerResources resources_;
  const float embedding_multiplier_;
  const float logits_multiplier_;
  const float logits_cap_;  // 0 for none
  std::vector<std::unique_ptr<Layer>> layers_;
  const Layer* last_with_state_ = nullptr;
  Norm norm_;
  const Matrix* lm_head_;
  const Matrix* embedding_;
};

}  // namespace partywall
