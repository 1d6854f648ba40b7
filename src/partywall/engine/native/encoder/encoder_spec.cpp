#include "encoder/encoder_spec.hpp"

namespace partywall {

EncoderSpec encoder_from(const Spec& spec) {
  EncoderSpec encoder{spec["words"], spec["positions"], spec["types"], spec["norm"], {}, {}, {}};
  for (const Spec& block : spec["blocks"].items) {
    encoder.blocks.push_back({block["q_proj"], block["k_proj"], block["v_proj"], block["o_proj"],
                              block["attention_norm"], block["up_proj"], block["down_proj"],
                              block["mlp_norm"], block["head_size"].integer()});
  }
  if (const Spec& head = spec["classifier"]) encoder.classifier = {head["dense"], head["out_proj"]};
  if (const Spec& token = spec["padding_token"]) encoder.padding_token = token.integer();
  return encoder;
}

}  // namespace partywall
