// down(f(gate(x)) * up(x)), where x is the normalised residual. It keeps no state.
#pragma once

#include "layers/layer.hpp"

namespace partywall {

struct Expert {
  Expert(const Spec& spec, LayerResources& resources);

  const Matrix& gate_up;
  const Matrix& down;
};

// Finishes a strip of a product with gate_up, into `gated`, [row][intermediate].
inline void gate_strip(const Step& step, Activation activation, Strip strip, Rows gated) {
  step.kernels.activate_and_mul(activation, strip.values, strip.columns / 2,
                                row_of(gated, strip.row) + strip.column / 2);
}

class GatedMlp final : public Layer {
 public:
  GatedMlp(const Spec& spec, LayerResources& resources);

  void measure(Arena& arena, int rows, int threads) const override;
  void run(Step& step, Arena arena, bool) const override;

  // As a shared expert: its result goes to `out`, [row][hidden], and not to the residual stream.
  void run_into(Step& step, Arena arena, Rows out) const;

 private:
  Rows run_gate(Step& step, Arena& arena) const;

  const Norm norm_;
  const Expert expert_;
  const Activation activation_;
  const LayerOutput output_;
};

}  // namespace partywall
