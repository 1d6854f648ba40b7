// An encoder's declaration, as engine/pooling/encoder_layers.py makes it.
#pragma once

#include <optional>

#include "spec.hpp"

namespace partywall {

struct EncoderBlockSpec {
  LinearSpec q_proj, k_proj, v_proj, o_proj;
  NormSpec attention_norm;
  LinearSpec up_proj, down_proj;
  NormSpec mlp_norm;
  int head_size;
};

struct ClassifierSpec {
  LinearSpec dense, out_proj;
};

struct EncoderSpec {
  LinearSpec words, positions, types;  // a token's vector is the sum of one row of each
  NormSpec norm;
  std::vector<EncoderBlockSpec> blocks;
  std::optional<ClassifierSpec> classifier;
  std::optional<int> padding_token;  // if there is one, positions are counted from after its id
};

EncoderSpec encoder_from(const Spec& spec);

}  // namespace partywall
