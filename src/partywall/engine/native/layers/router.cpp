#include "layers/router.hpp"

#include <numeric>

namespace partywall {

Router::Router(const Spec& spec, LayerResources& resources)
    : norm_(resources.weights.add_norm(spec["norm"])),
      proj_(resources.weights.add_stacked({spec["proj"]})),
      top_k_(spec["top_k"].integer()),
      softmax_(spec["scoring"].text == "softmax"),
      renormalises_(spec["renormalises"].flag()),
      multiplier_(spec["multiplier"].real()) {
  resources.require_hidden({norm_.size, proj_.inputs});
  require(top_k_ > 0 && top_k_ <= experts(), "a router chooses more experts than there are");
  Weights& weights = resources.weights;
  if (const Spec& bias = spec["choice_bias"]) choice_bias_ = weights.add_floats(bias, experts());
  if (const Spec& scales = spec["expert_scales"]) {
    expert_scales_ = weights.add_floats(scales, experts());
  }
}

Router::Buffers Router::take_buffers(Arena& arena, int rows, int threads) const {
  return {arena.take(rows, experts()), arena.take(threads, experts()),
          arena.take_array<Route>(rows * top_k_)};
}

void Router::route(Step& step, const Buffers& buffers) const {
  step.rms_norm(norm_, proj_);
  step.linear_into(proj_, buffers.scores);
  step.for_each_row([&](int row, int thread) {
    float* scores = row_of(buffers.scores, row);
    score(step.kernels, scores);
    choose(scores, reinterpret_cast<int32_t*>(row_of(buffers.ranked, thread)),
           buffers.routes + row * top_k_);
  });
}

void Router::score(const Kernels& kernels, float* scores) const {
  zero_padding(scores, experts());
  if (!softmax_) return kernels.activate(Activation::sigmoid, scores, experts());
  float max;
  const float sum = kernels.exponentiate(scores, experts(), 1, &max);
  for (int expert = 0; expert < experts(); expert++) scores[expert] /= sum;
}

void Router::choose(const float* scores, int32_t* ranked, Route* routes) const {
  const auto merit = [&](int expert) {
    return scores[expert] + (choice_bias_ ? choice_bias_[expert] : 0);
  };
  // A tie goes to the lower number. Even with NaNs, a row gets experts that exist and differ.
  std::iota(ranked, ranked + experts(), 0);
  float total = 0;
  for (int rank = 0; rank < top_k_; rank++) {
    int best = rank;
    float most = merit(ranked[rank]);
    for (int other = rank + 1; other < experts(); other++) {
      if (merit(ranked[other]) > most) most = merit(ranked[best = other]);
    }
    std::rotate(ranked + rank, ranked + best, ranked + best + 1);
    total += scores[ranked[rank]];
  }
  for (int rank = 0; rank < top_k_; rank++) {
    const int expert = ranked[rank];
    const float share = renormalises_ ? scores[expert] / (total + 1e-20f) : scores[expert];
    const float scale = expert_scales_ ? expert_scales_[expert] : 1;
    routes[rank] = {expert, share * multiplier_ * scale, 0};
  }
}

}  // namespace partywall
