// The gated delta rule, one token after another: a chunked form would round by where chunks end.
// Vectors run across a head's values, and each sum is one chain, in order of the key's elements.
#pragma once

#include "kernels/tiles.hpp"

namespace partywall {
namespace {

// These panels of the state depend on no others, so they stay in the nearest cache for all tokens.
template <int PanelCount>
void delta_rule_from(const DeltaRuleTask& task, int panel) {
  constexpr int kVectors = PanelCount * kVectorsPerPanel;
  const size_t panel_size = size_t(task.key_size) * kLanes;
  for (; panel + PanelCount <= panels_for(task.value_size); panel += PanelCount) {
    // Calls visit(vector, its place in row k of the state, k).
    const auto for_each_element = [&](auto visit) {
      float* row = task.state + panel * panel_size;
      for (int k = 0; k < task.key_size; k++, row += kLanes) {
        PARTYWALL_UNROLL
        for (int v = 0; v < kVectors; v++) {
          visit(v, row + v / kVectorsPerPanel * panel_size + v % kVectorsPerPanel * kWidth, k);
        }
      }
    };
    for (int token = 0; token < task.tokens; token++) {
      const float* __restrict query = from_row(task.queries, token).data;
      const float* __restrict key = from_row(task.keys, token).data;
      const float kept = from_row(task.gates, token).data[0];
      const float strength = from_row(task.gates, token).data[1];
      float* values = from_row(task.values, token).data + panel * kLanes;

      Floats change[kVectors]{};
      for_each_element([&](int v, float* at, int k) { change[v] += load(at) * key[k]; });
      PARTYWALL_UNROLL
      for (int v = 0; v < kVectors; v++) {
        change[v] = (load(values + v * kWidth) - change[v] * kept) * strength;
      }
      Floats out[kVectors]{};
      for_each_element([&](int v, float* at, int k) {
        const Floats element = load(at) * kept + change[v] * key[k];
        store(at, element);
        out[v] += element * query[k];
      });
      PARTYWALL_UNROLL
      for (int v = 0; v < kVectors; v++) store(values + v * kWidth, out[v]);
    }
  }
  if constexpr (PanelCount > 1) delta_rule_from<1>(task, panel);
}

// Four chains hide the latency of an addition.
void delta_rule(const DeltaRuleTask& task) { delta_rule_from<4 / kVectorsPerPanel>(task, 0); }

}  // namespace
}  // namespace partywall
