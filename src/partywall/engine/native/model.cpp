#include "model.hpp"

#include "functions.hpp"

namespace partywall {

Model::Model(const ModelSpec& spec, const Kernels& kernels, bool byte_weights)
    : kernels(kernels), resources_{Weights(kernels, byte_weights), spec.embedding.inputs} {
  require(spec.norm.size == resources_.hidden && spec.lm_head.inputs == resources_.hidden &&
              spec.lm_head.outputs == spec.embedding.outputs && !spec.embedding.bias,
          "the embedding and the output do not fit together");
  for (const LayerSpec& layer : spec.layers) {
    const size_t state_before = resources_.f16_per_page;
    layers_.push_back(
        std::visit([&](const auto& kind) { return make_layer(kind, resources_); }, layer));
    if (resources_.f16_per_page > state_before) last_with_state_ = layers_.back().get();
  }
  require(last_with_state_ != nullptr, "no layer keeps any state");
  norm_ = weights().add_norm(spec.norm);
  lm_head_ = &weights().add_stacked({spec.lm_head});
  const bool tied = spec.embedding.name == spec.lm_head.name;
  embedding_ = tied ? lm_head_ : &weights().add_stacked({spec.embedding});
  weights().allocate();
}

StepBuffers Model::take_buffers(Arena& arena, int rows, int threads) const {
  return StepBuffers(arena, rows, threads, resources_.hidden, resources_.weights.widest_input(),
                     int(resources_.rope_frequencies.size()));
}

size_t Model::scratch_size(int rows, int threads) const {
  Arena arena(nullptr);
  take_buffers(arena, rows, threads);
  size_t largest = 0;
  for (const auto& layer : layers_) largest = std::max(largest, layer->scratch_size(rows, threads));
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
      tokens.push_back({id, segment.start + i, pages[s].data(), i >= count - segment.logit_rows});
    }
  }
  return tokens;
}

void Model::step(ThreadPool& threads, const PageTable& table, const std::vector<Segment>& segments,
                 std::span<float> scratch, std::span<float> logits) const {
  const std::vector<PageAddresses> pages = open_pages(table, segments);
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
  step.embed(*embedding_, resources_.rope_frequencies);
  for (const auto& layer : layers_) layer->run(step, arena, layer.get() == last_with_state_);
  step.rms_norm(norm_);
  step.linear_into(*lm_head_, {logits.data(), size_t(vocabulary())});
  mark_written(table, segments);
}

}  // namespace partywall
