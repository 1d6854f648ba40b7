// A model's declaration, as engine/spec.py makes it. A name is that of a module in the checkpoint,
// whose tensors are NAME.weight and perhaps NAME.bias.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace partywall {

struct LinearSpec {
  std::string name;
  int inputs;
  int outputs;
  bool bias;
};

struct NormSpec {
  std::string name;
  int size;
  float epsilon;
};

struct AttentionSpec {
  NormSpec norm;
  LinearSpec q_proj, k_proj, v_proj, o_proj;
  int head_size;
  std::vector<double> rope_frequencies;  // [head_size / 2], in revolutions for each position
  std::optional<NormSpec> q_norm, k_norm;
};

struct GatedMlpSpec {
  NormSpec norm;
  LinearSpec gate_proj, up_proj, down_proj;
};

using LayerSpec = std::variant<AttentionSpec, GatedMlpSpec>;

struct ModelSpec {
  LinearSpec embedding;  // a token's vector is one of its rows
  std::vector<LayerSpec> layers;
  NormSpec norm;
  LinearSpec lm_head;  // with the embedding's name, it is the same matrix
};

}  // namespace partywall
