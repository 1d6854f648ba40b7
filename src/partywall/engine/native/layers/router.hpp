// Chooses each row's experts, from that row alone. No expert has a capacity, so none is ever full.
#pragma once

#include "layers/layer.hpp"

namespace partywall {

// One of a row's experts.
struct Route {
  int32_t expert;
  float weight;
  int32_t slot;  // where the row is, once all are grouped by expert
};

class Router {
 public:
  struct Buffers {
    Rows scores;    // [row][expert]
    Rows ranked;    // [thread][expert], their numbers
    Route* routes;  // [row][top_k], best first
  };

  Router(const Spec& spec, LayerResources& resources);

  int experts() const { return proj_.outputs; }
  int top_k() const { return top_k_; }

  Buffers take_buffers(Arena& arena, int rows, int threads) const;
  // Fills each route's expert and weight. It leaves its normalised input in the step's operands.
  void route(Step& step, const Buffers& buffers) const;

 private:
  void score(const Kernels& kernels, float* scores) const;
  void choose(const float* scores, int32_t* ranked, Route* routes) const;

  const Norm norm_;
  const Matrix& proj_;
  const int top_k_;
  const bool softmax_;
  const bool renormalises_;
  const float multiplier_;
  const float* choice_bias_ = nullptr;
  const float* expert_scales_ = nullptr;
};

}  // namespace partywall
