// From the rows of one input to its vector. Sums are in doubles, in order.
#pragma once

#include <span>
#include <string>

#include "kernels/kernels.hpp"

namespace partywall {

// Named as in sentence-transformers.
enum class Pooling { cls, lasttoken, max, mean, mean_sqrt_len_tokens, weightedmean };

// Throws std::invalid_argument unless there is such a mode.
Pooling pooling_named(const std::string& name);

// `tokens` is [count][out.size()].
void pool(Pooling pooling, Rows tokens, int count, std::span<float> out);

// Scales to a Euclidean length of 1. A vector of zeros stays as it is.
void normalize(std::span<float> vector);

// A cross-encoder's logit as a score between 0 and 1.
double relevance(double logit);

}  // namespace partywall
