// From one row of finite logits to a token. Equal logits rank by token id, lowest first.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.hpp"

namespace partywall {

struct Filters {
  float temperature;  // zero takes the best token
  int top_k;          // zero keeps all
  double top_p;
  double min_p;
};

// `draw` is uniform over all 64-bit values.
int32_t pick_token(const Kernels& kernels, std::span<const float> logits, Filters filters,
                   uint64_t draw);

// ln(sum(exp(logits))): a logit minus this is its log-probability.
double log_partition(const Kernels& kernels, std::span<const float> logits);

std::vector<int32_t> best_tokens(std::span<const float> logits, size_t count);

}  // namespace partywall
