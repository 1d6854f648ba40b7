#include "encoder/pooling.hpp"

#include <stdexcept>

#include "functions.hpp"
#include "step.hpp"

namespace partywall {
namespace {

void pool_max(Rows tokens, int count, std::span<float> out) {
  std::copy_n(tokens.data, out.size(), out.data());
  for (int row = 1; row < count; row++) {
    const float* values = row_of(tokens, row);
    for (size_t i = 0; i < out.size(); i++) {
      if (values[i] > out[i] || std::isnan(values[i])) out[i] = values[i];
    }
  }
}

// Row r has the weight 1 + r * slope.
void pool_sum(Rows tokens, int count, double slope, double divisor, std::span<float> out) {
  for (size_t first = 0; first < out.size(); first += kLanes) {
    double sums[kLanes] = {};
    for (int row = 0; row < count; row++) {
      const float* values = row_of(tokens, row) + first;
      for (int i = 0; i < kLanes; i++) sums[i] += values[i] * (1 + row * slope);
    }
    for (size_t i = first; i < std::min(first + kLanes, out.size()); i++) {
      out[i] = float(sums[i - first] / divisor);
    }
  }
}

}  // namespace

Pooling pooling_named(const std::string& name) {
  if (name == "cls") return Pooling::cls;
  if (name == "lasttoken") return Pooling::lasttoken;
  if (name == "max") return Pooling::max;
  if (name == "mean") return Pooling::mean;
  if (name == "mean_sqrt_len_tokens") return Pooling::mean_sqrt_len_tokens;
  if (name == "weightedmean") return Pooling::weightedmean;
  throw std::invalid_argument("there is no pooling mode " + name);
}

void pool(Pooling pooling, Rows tokens, int count, std::span<float> out) {
  switch (pooling) {
    case Pooling::cls: std::copy_n(tokens.data, out.size(), out.data()); return;
    case Pooling::lasttoken: std::copy_n(row_of(tokens, count - 1), out.size(), out.data()); return;
    case Pooling::max: return pool_max(tokens, count, out);
    case Pooling::mean: return pool_sum(tokens, count, 0, count, out);
    case Pooling::mean_sqrt_len_tokens: return pool_sum(tokens, count, 0, std::sqrt(count), out);
    case Pooling::weightedmean: return pool_sum(tokens, count, 1, count * (count + 1.0) / 2, out);
  }
}

void normalize(std::span<float> vector) {
  const DefaultFloatMode mode;
  double squares = 0;
  for (const double value : vector) squares += value * value;
  const double length = std::max(std::sqrt(squares), 1e-12);
  for (float& value : vector) value = float(value / length);
}

double relevance(double logit) {
  const DefaultFloatMode mode;
  return sigmoid(logit);
}

}  // namespace partywall
