#include "sampling.hpp"

#include <algorithm>

#include "functions.hpp"
#include "matrix.hpp"

namespace partywall {
namespace {

// Below this, dividing by the temperature could overflow, and only the best token has weight.
constexpr float kColdest = 1e-6f;

// Logits that are passed over together, in vectors, when none of them can be among the best.
constexpr size_t kScanned = 128;

// Weights are whole numbers, so their sums are exact in whatever order a selection leaves them.
uint64_t whole(float weight) { return uint32_t(int32_t(weight * 0x1p30f)); }

struct RanksHigher {
  std::span<const float> logits;
  bool operator()(int32_t a, int32_t b) const {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  }
};

// exp((logit - max) * scale) for each token. It is scratch, so it is wiped.
struct TokenWeights {
  TokenWeights(const Kernels& kernels, std::span<const float> logits, float scale)
      : values(padded(int(logits.size()))) {
    std::copy(logits.begin(), logits.end(), values.begin());
    sum = kernels.exponentiate(values.data(), int(logits.size()), scale, &max);
  }
  ~TokenWeights() {
    std::fill(values.begin(), values.end(), 0.0f);
    asm volatile("" : : "r"(values.data()) : "memory");  // or the fill is dropped as a dead store
  }

  std::vector<float> values;
  float sum, max;
};

// The lowest-ranked token that top_k and then top_p keep, found without sorting.
int32_t last_kept(const std::vector<float>& weights, RanksHigher order, Filters filters) {
  std::vector<int32_t> tokens;
  for (size_t token = 0; token < order.logits.size(); token++) {
    if (whole(weights[token]) > 0) tokens.push_back(int32_t(token));
  }
  auto low = tokens.begin();
  auto high = tokens.end();
  if (filters.top_k > 0 && filters.top_k < high - low) {
    high = low + filters.top_k;
    std::nth_element(low, high, tokens.end(), order);
  }
  const auto weight_of = [&](auto begin, auto end) {
    uint64_t sum = 0;
    for (; begin != end; ++begin) sum += whole(weights[*begin]);
    return sum;
  };
  const double wanted = filters.top_p * double(weight_of(low, high));
  for (uint64_t above = 0; high - low > 1;) {
    const auto middle = low + (high - low) / 2;
    std::nth_element(low, middle, high, order);
    const uint64_t through_middle = above + weight_of(low, middle);
    if (double(through_middle) >= wanted) {
      high = middle;
    } else {
      above = through_middle;
      low = middle;
    }
  }
  return *low;
}

}  // namespace

int32_t pick_token(const Kernels& kernels, std::span<const float> logits, Filters filters,
                   uint64_t draw) {
  const DefaultFloatMode mode;
  if (filters.temperature < kColdest) return best_tokens(logits, 1)[0];
  TokenWeights weights(kernels, logits, 1.0f / filters.temperature);
  std::vector<float>& values = weights.values;
  const int32_t count = int32_t(logits.size());

  if (filters.top_k > 0 || filters.top_p < 1) {
    const int32_t last = last_kept(values, RanksHigher{logits}, filters);
    const float cut = logits[last];
    for (int32_t t = 0; t <= last; t++) values[t] = logits[t] >= cut ? values[t] : 0;
    for (int32_t t = last + 1; t < count; t++) values[t] = logits[t] > cut ? values[t] : 0;
  }
  const float least = float(filters.min_p);
  uint64_t total = 0;
  for (float& value : values) {
    value = value >= least ? value : 0;
    total += whole(value);
  }
  uint64_t remaining = uint64_t((unsigned __int128)draw * total >> 64);
  int32_t token = 0;
  for (; token < count - 1 && remaining >= whole(values[token]); token++) {
    remaining -= whole(values[token]);
  }
  return token;
}

double log_partition(const Kernels& kernels, std::span<const float> logits) {
  const DefaultFloatMode mode;
  const TokenWeights weights(kernels, logits, 1.0f);
  return double(weights.max) + logarithm(weights.sum);
}

std::vector<int32_t> best_tokens(std::span<const float> logits, size_t count) {
  std::vector<int32_t> best;
  if (count == 0) return best;
  float bar = -INFINITY;
  for (size_t first = 0; first < logits.size(); first += kScanned) {
    const auto some = logits.subspan(first, std::min(kScanned, logits.size() - first));
    int above = 0;
    for (const float logit : some) above += logit > bar;
    for (int32_t token = first; above && token < int32_t(first + some.size()); token++) {
      if (logits[token] <= bar) continue;
      best.insert(std::upper_bound(best.begin(), best.end(), token, RanksHigher{logits}), token);
      if (best.size() > count) best.pop_back();
      if (best.size() == count) bar = logits[best.back()];
    }
  }
  return best;
}

}  // namespace partywall
