// One block of an encoder: attention over the whole input, then an MLP, each followed by a
// LayerNorm. Attention is the only place where rows meet, and each of its tasks is given the rows
// of one input alone.
#pragma once

#include "encoder/encoder_spec.hpp"
#include "step.hpp"

namespace partywall {

class EncoderBlock {
 public:
  // Throws std::invalid_argument if the spec's sizes do not fit together.
  EncoderBlock(const EncoderBlockSpec& spec, int hidden, Weights& weights);

  // Floats that `run` takes from its arena.
  size_t scratch_size(int rows, int threads) const;

  // The residual stream must be the step's input, and is so again afterwards. With
  // `only_first_rows`, all but the first row of each input are dropped as soon as they can be.
  void run(Step& step, Arena arena, std::span<const RowRange> inputs, bool only_first_rows) const;

 private:
  struct Buffers {
    Rows projected;  // [row][3][head][head_size]: queries, keys and values; later
                     // [row][intermediate]
    Rows attended;   // [row][head][head_size]
    Rows pages;      // [thread][page][2][kLanes][padded head_size] in f16, of one head of one input
    Rows per_thread;  // [thread], for kTaskRows queries
  };
  struct Queries {
    RowRange rows;
    RowRange input;  // which holds them
  };

  Buffers take_buffers(Arena& arena, int rows, int threads) const;
  size_t f16_per_page() const { return size_t(2) * kLanes * padded(head_size_); }
  void copy_head(const Buffers& buffers, int row, int head, float scale, float* out) const;
  void attend(Step& step, const Buffers& buffers, std::span<const RowRange> inputs,
              bool only_first_rows) const;
  void fill_pages(const Kernels& kernels, const Buffers& buffers, RowRange input, int head,
                  uint16_t* const* pages, float* scratch) const;
  void attend_head(const Kernels& kernels, const Buffers& buffers, Queries queries, int head,
                   uint16_t* const* pages, float* scratch) const;

  const int head_size_;
  const int heads_;
  const Matrix& qkv_;
  const Matrix& out_;
  const Norm attention_norm_;
  const Matrix& up_;
  const Matrix& down_;
  const Norm mlp_norm_;
};

}  // namespace partywall
