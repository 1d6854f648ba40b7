// residual += down(silu(gate(x)) * up(x)), where x is the normalised residual. It keeps no state.
#include "layers/layer.hpp"

namespace partywall {
namespace {

class GatedMlp final : public Layer {
 public:
  GatedMlp(const GatedMlpSpec& spec, Weights& weights)
      : norm_(weights.add_norm(spec.norm)),
        gate_up_(weights.add_interleaved(spec.gate_proj, spec.up_proj)),
        down_(weights.add_stacked({spec.down_proj})) {}

  size_t scratch_size(int rows, int) const override {
    Arena arena(nullptr);
    arena.take(rows, down_.inputs);
    return arena.used();
  }

  void run(Step& step, Arena arena, bool) const override {
    const Rows gated = arena.take(step.rows(), down_.inputs);  // [row][intermediate]
    step.rms_norm(norm_);
    step.linear(gate_up_, [&](Strip strip) {
      step.kernels.silu_and_mul(strip.values, strip.columns / 2,
                                row_of(gated, strip.row) + strip.column / 2);
    });
    step.add_to_residual(gated, down_);
  }

 private:
  const Norm norm_;
  const Matrix& gate_up_;
  const Matrix& down_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const GatedMlpSpec& spec, LayerResources& resources) {
  for (const int size : {spec.norm.size, spec.gate_proj.inputs, spec.down_proj.outputs}) {
    require(size == resources.hidden, "an MLP does not fit the hidden size");
  }
  require(spec.down_proj.inputs == spec.up_proj.outputs, "an MLP's projections do not fit");
  return std::make_unique<GatedMlp>(spec, resources.weights);
}

}  // namespace partywall
