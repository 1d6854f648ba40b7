// Encoder runs an EncoderSpec over inputs that are packed end to end: the embeddings, each block
// in turn, and then pooling or the classifier. It holds no tenant data.
#pragma once

#include "encoder/encoder_block.hpp"
#include "encoder/pooling.hpp"

namespace partywall {

struct EncoderBatch {
  std::vector<int32_t> lengths;  // [input]
  std::vector<int32_t> tokens;   // [row]
  std::vector<int32_t> types;    // [row]
};

class Encoder {
 public:
  // Throws std::invalid_argument if the spec's sizes do not fit together.
  Encoder(const EncoderSpec& spec, const Kernels& kernels, const Spec& packings);

  Weights& weights() { return weights_; }
  int dimensions() const { return out_proj_ ? out_proj_->outputs : hidden_; }

  // Floats of scratch that a batch of `rows` tokens needs.
  size_t scratch_size(int rows, int threads) const;

  // Writes `out`, [input][dimensions]. A classifier reads each input's first row, whatever
  // `pooling` says. Nothing is read from `scratch` that this call has not written. Throws
  // std::invalid_argument before it writes anything.
  void run(ThreadPool& threads, const EncoderBatch& batch, Pooling pooling,
           std::span<float> scratch, std::span<float> out) const;

 private:
  StepBuffers take_buffers(Arena& arena, int rows, int threads) const;
  int first_position() const { return padding_token_ ? *padding_token_ + 1 : 0; }
  std::vector<RowRange> inputs_of(const EncoderBatch& batch) const;
  std::vector<BatchRow> tokens_of(const EncoderBatch& batch,
                                  std::span<const RowRange> inputs) const;
  void classify(Step& step, Arena arena, float* logits) const;

  const Kernels& kernels_;
  const int hidden_;
  const std::optional<int> padding_token_;
  Weights weights_;
  const Matrix& words_;
  const Matrix& positions_;
  const Matrix& types_;
  const Norm norm_;
  std::vector<EncoderBlock> blocks_;
  const Matrix* dense_ = nullptr;
  const Matrix* out_proj_ = nullptr;
};

}  // namespace partywall
