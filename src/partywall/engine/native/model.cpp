#include "model.hpp"

#include "functions.hpp"

namespace partywall {

std::unique_ptr<Layer> make_layer(const Spec& spec, LayerResources& resources) {
  static const std::map<std::string, LayerFactory> kinds{
      {"Attention", make_attention},
      {"GatedDeltaNet", make_gated_delta_net},
      {"GatedMlp", make_gated_mlp},
      {"LatentAttention", make_latent_attention},
      {"LayerInput", make_layer_input},
      {"LayerInputs", make_layer_inputs},
      {"MixtureOfExperts", make_mixture_of_experts},
      {"Rescale", make_rescale},
  };
  require(kinds.contains(spec.text), "the CPU back end has no such kind of layer");
  return kinds.at(spec.text)(spec, resources);
}

Model::Model(const Spec& spec, size_t f16_per_page, const Kernels& kernels, const Spec& packings,
             const LayerFactory& make)
    : kernels(kernels),
      resources_(Weights(kernels, packings), spec["embedding"], f16_per_page),
      embedding_multiplier_(spec["embedding_multiplier"].real()),
      logits_multiplier_(spec["logits_multiplier"].real()),
      logits_cap_(spec["logits_cap"].real()) {
  const LinearSpec embedding = spec["embedding"];
  const LinearSpec lm_head = spec["lm_head"];
  if (const Spec& inputs = spec["layer_inputs"]) layers_.push_back(make(inputs, resources_));
  for (const Spec& layer : spec["layers"].items) {
    const int claims_before = resources_.claims();
    layers_.push_back(make(layer, resources_));
    if (resources_.claims() > claims_before) last_with_state_ = layers_.back().get();
  }
  require(last_with_state_ != nullptr, "no layer keeps any state");
  norm_ = weights().add_norm(spec["norm"]);
  require(norm_.size == embedding.inputs && lm_head.inputs == embedding.inputs &&
              lm_head.outputs == embedding.outputs && !embedding.bias,
          "the embedding and the output do not fit together");
  lm_head_ = &weights().add_stacked({lm_head});
  embedding_ = embedding.name == lm_head.name ? lm_head_ : &weights().add_stacked({embedding});
  weights().allocate();
}

StepBuffers Model::take_buffers(Arena& arena, int rows, int threads) const {
  return StepBuffers(arena, rows, threads,
                     {resources_.hidden, resources_.weights.widest_input(),
                      int(resources_.rope_frequencies.size()), resources_.layer_inputs});
}

size_t Model::scratch_size(int rows, int threads) const {
  Arena arena(nullptr);
  take_buffers(arena, rows, threads);
  size_t largest = 0;
  for (const auto& layer : layers_) {
    Arena own(nullptr);
    layer->measure(own, rows, threads);
    largest = std::max(largest, own.used());
  }
  return arena.used() + largest;
}

std::vector<BatchRow> Model::tokens_of(const std::vector<Segment>& segments,
                                       const std::vector<PageAddresses>& pages) const {
  std::vector<BatchRow> tokens;
  for (size_t s = 0; s < segments.size(); s++) {
    const Segment& segment = segments[s];
    const int count = int(segment.tokens.size());
    require(segment.logit_rows >= 0 && segment.logit_rows <= count,
            "a segment wants more logits than it has tokens");
    for (int i = 0; i < count; i++) {
      const int32_t id = segment.tokens[i];
      require(id >= 0 && id < vocabulary(), "a token id is outside the vocabulary");
      tokens.push_back(
          {id, segment.start + i, &pages[s], i >= count - segment.logit_rows, segment.owner});
    }
  }
  return tokens;
}

void Model::step(ThreadPool& threads, const PageTable& table, const std::vector<Segment>& segments,
                 std::span<float> scratch, std::span<float> logits) const {
  const std::vector<PageAddresses> pages =
      open_pages(table, resources_.side, segments, Access::write);
  std::vector<BatchRow> tokens = tokens_of(segments, pages);
  const int rows = int(tokens.size());
  const size_t logit_rows = std::ranges::count_if(tokens, &BatchRow::wants_logits);
  require(table.f16_per_page == f16_per_page() &&
              scratch.size() >= scratch_size(rows, threads.size()) &&
              logits.size() == logit_rows * vocabulary(),
          "a buffer has the wrong size");

  const DefaultFloatMode mode;
  Arena arena(scratch.data());
  Step step(kernels, threads, std::move(tokens), take_buffers(arena, rows, threads.size()));
  embed(step);
  for (const auto& layer : layers_) layer->run(step, arena, layer.get() == last_with_state_);
  write_logits(step, {logits.data(), size_t(vocabulary())});
  close_pages(table, segments, Access::write);
}

void Model::roll_back(const PageTable& table, const std::vector<Segment>& segments) const {
  const auto pages = open_pages(table, resources_.side, segments, Access::roll_back);
  require(table.f16_per_page == f16_per_page(), "a buffer has the wrong size");
  for (const BatchRow& token : tokens_of(segments, pages)) {
    for (const auto& layer : layers_) layer->wipe(kernels, token);
  }
  close_pages(table, segments, Access::roll_back);
}

void Model::embed(Step& step) const {
  step.embed(*embedding_, resources_.rope_frequencies);
  if (embedding_multiplier_ != 1) step.scale_residual(embedding_multiplier_, resources_.hidden);
}

void Model::write_logits(Step& step, Rows logits) const {
  step.rms_norm(norm_, *lm_head_);
  step.linear(*lm_head_, [&](Strip strip) {
    float* out = strip.place_in(logits);
    if (!logits_cap_) {
      for (int i = 0; i < strip.columns; i++) out[i] = strip.values[i] * logits_multiplier_;
      return;
    }
    // tanh(x) is 2 sigmoid(2x) - 1.
    for (int i = 0; i < strip.columns; i++) strip.values[i] *= 2 * logits_multiplier_ / logits_cap_;
    kernels.activate(Activation::sigmoid, strip.values, strip.columns);
    for (int i = 0; i < strip.columns; i++) out[i] = (2 * strip.values[i] - 1) * logits_cap_;
  });
}

}  // namespace partywall
