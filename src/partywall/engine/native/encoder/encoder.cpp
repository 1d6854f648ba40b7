#include "encoder/encoder.hpp"

#include "functions.hpp"

namespace partywall {

Encoder::Encoder(const EncoderSpec& spec, const Kernels& kernels, const Spec& packings)
    : kernels_(kernels),
      hidden_(spec.words.inputs),
      padding_token_(spec.padding_token),
      weights_(kernels, packings),
      words_(weights_.add_stacked({spec.words})),
      positions_(weights_.add_stacked({spec.positions})),
      types_(weights_.add_stacked({spec.types})),
      norm_(weights_.add_layer_norm(spec.norm)) {
  for (const int size : {positions_.inputs, types_.inputs, norm_.size}) {
    require(size == hidden_, "the embeddings do not fit together");
  }
  require(!padding_token_ || (*padding_token_ >= 0 && *padding_token_ < positions_.outputs),
          "the padding token has no position");
  require(!spec.blocks.empty(), "an encoder has no blocks");
  for (const EncoderBlockSpec& block : spec.blocks) blocks_.emplace_back(block, hidden_, weights_);
  if (spec.classifier) {
    dense_ = &weights_.add_stacked({spec.classifier->dense});
    out_proj_ = &weights_.add_stacked({spec.classifier->out_proj});
    for (const int size : {dense_->inputs, dense_->outputs, out_proj_->inputs}) {
      require(size == hidden_, "the classifier does not fit the hidden size");
    }
  }
  weights_.allocate();
}

StepBuffers Encoder::take_buffers(Arena& arena, int rows, int threads) const {
  return StepBuffers(arena, rows, threads, {hidden_, weights_.widest_input()});
}

size_t Encoder::scratch_size(int rows, int threads) const {
  Arena arena(nullptr);
  take_buffers(arena, rows, threads);
  // The classifier needs less than any block.
  size_t largest = 0;
  for (const auto& block : blocks_) largest = std::max(largest, block.scratch_size(rows, threads));
  return arena.used() + largest;
}

std::vector<RowRange> Encoder::inputs_of(const EncoderBatch& batch) const {
  // Far more than a batch should hold, and few enough that no size overflows an int.
  constexpr size_t kMostRows = 1 << 17;
  require(batch.tokens.size() <= kMostRows, "a batch has too many tokens");
  require(batch.types.size() == batch.tokens.size(), "tokens and types differ in number");
  const int rows = int(batch.tokens.size());
  std::vector<RowRange> inputs;
  int first = 0;
  for (const int length : batch.lengths) {
    require(length > 0, "an input is empty");
    require(length <= positions_.outputs - first_position(), "an input is longer than the context");
    require(length <= rows - first, "the lengths do not add up to the tokens");
    inputs.push_back({first, length});
    first += length;
  }
  require(first == rows, "the lengths do not add up to the tokens");
  return inputs;
}

std::vector<BatchRow> Encoder::tokens_of(const EncoderBatch& batch,
                                         std::span<const RowRange> inputs) const {
  std::vector<BatchRow> tokens;
  for (const RowRange input : inputs) {
    int next_position = first_position();
    for (int row = input.first; row < input.first + input.count; row++) {
      const int32_t id = batch.tokens[row];
      const int32_t type = batch.types[row];
      require(id >= 0 && id < words_.outputs, "a token id is outside the vocabulary");
      require(type >= 0 && type < types_.outputs, "a token type is not one of the model's");
      // RoBERTa does not count its padding token, even in the middle of a text.
      const int position = id == padding_token_ ? id : next_position++;
      tokens.push_back({id, position, nullptr, row == input.first});
    }
  }
  return tokens;
}

void Encoder::classify(Step& step, Arena arena, float* logits) const {
  const Rows pooled = arena.take(step.rows(), hidden_);  // [input][hidden]
  step.linear(*dense_, [&](Strip strip) {
    float* out = row_of(pooled, strip.row) + strip.column;
    for (int i = 0; i < strip.columns; i++) out[i] = float(hyperbolic_tangent(strip.values[i]));
  });
  step.take_input(pooled, *out_proj_);
  step.linear_into(*out_proj_, {logits, size_t(dimensions())});
}

void Encoder::run(ThreadPool& threads, const EncoderBatch& batch, Pooling pooling,
                  std::span<float> scratch, std::span<float> out) const {
  const std::vector<RowRange> inputs = inputs_of(batch);
  std::vector<BatchRow> tokens = tokens_of(batch, inputs);
  const int rows = int(tokens.size());
  require(scratch.size() >= scratch_size(rows, threads.size()) &&
              out.size() == inputs.size() * dimensions(),
          "a buffer has the wrong size");

  const DefaultFloatMode mode;
  Arena arena(scratch.data());
  Step step(kernels_, threads, std::move(tokens), take_buffers(arena, rows, threads.size()));
  step.embed(words_, {});
  step.add_embedding(types_, [&](int row) { return batch.types[row]; });
  step.add_embedding(positions_, [&](int row) { return step.token(row).position; });
  step.layer_norm(norm_);

  const bool only_first_rows = out_proj_ || pooling == Pooling::cls;
  for (const EncoderBlock& block : blocks_) {
    block.run(step, arena, inputs, only_first_rows && &block == &blocks_.back());
  }
  if (out_proj_) return classify(step, arena, out.data());
  threads.run(int(inputs.size()), [&](int index, int) {
    const RowRange kept = only_first_rows ? RowRange{index, 1} : inputs[index];
    pool(pooling, step.residual_from(kept.first), kept.count,
         out.subspan(size_t(index) * hidden_, hidden_));
  });
}

}  // namespace partywall
