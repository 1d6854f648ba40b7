// The weights of a Llama model, or of a variation on it. They hold no tenant data and do not change
// once loaded.
#pragma once

#include <memory>
#include <vector>

#include "matrix.hpp"

namespace partywall {

struct Shape {
  int layers, hidden, intermediate, heads, kv_heads, head_size, vocabulary;
  bool tied;          // the embedding is the output matrix too
  bool biased;        // queries, keys and values have biases, as in Qwen2
  bool normed_heads;  // each head's query and key is normalised, as in Qwen3
  float epsilon;
  std::vector<double> turns;  // per position, for each rotated pair of a head

  int group() const { return heads / kv_heads; }
  // One key-value head of one layer takes this much of a page: its keys, then its values.
  size_t halves_per_head() const { return size_t(2) * kLanes * padded(head_size); }
  size_t halves_per_page() const { return halves_per_head() * kv_heads * layers; }
};

enum class Tensor {
  embedding,
  attention_gain,
  query,
  key,
  value,
  attention_out,
  mlp_gain,
  gate,
  up,
  down,
  final_gain,
  output,
  query_bias,
  key_bias,
  value_bias,
  query_gain,
  key_gain,
};

struct Layer {
  std::vector<float> attention_gain, mlp_gain, query_gain, key_gain;
  std::vector<float> bias;  // of query_key_value
  Matrix query_key_value, attention_out;
  Matrix gate_up;  // a panel of gates, then the matching panel of values
  Matrix down;
};

class Model {
 public:
  Model(Shape shape, const Kernels& kernels, bool byte_weights);

  // Stores `rows` rows of a tensor, from `first_row` on. A vector is one row. Throws
  // std::invalid_argument if they do not fit or are not finite.
  void load(Tensor tensor, int layer, int first_row, const float* values, int rows, int columns);

  const Shape shape;
  const Kernels& kernels;
  Matrix embedding, output;
  std::vector<Layer> layers;
  std::vector<float> final_gain;

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* address) const;
  };
  std::unique_ptr<void, Unmap> memory_;
};

}  // namespace partywall
