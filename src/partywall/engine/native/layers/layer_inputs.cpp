// Gemma 4's additions to a block: a small input from each token's embedding, and a learned scale.
#include <cmath>

#include "layers/layer.hpp"

namespace partywall {
namespace {

// Runs first, while the residual stream is the embedding, and fills the step's layer inputs.
class LayerInputs final : public Layer {
 public:
  LayerInputs(const Spec& spec, LayerResources& resources)
      : table_(resources.weights.add_stacked({spec["table"]})),
        proj_(resources.weights.add_stacked({spec["proj"]})),
        norm_(resources.weights.add_norm(spec["norm"])) {
    resources.require_hidden({proj_.inputs});
    require(table_.outputs >= resources.vocabulary && table_.inputs == proj_.outputs &&
                table_.inputs % norm_.size == 0,
            "the per-layer embeddings do not fit together");
    resources.layer_inputs = table_.inputs;
  }

  void measure(Arena& arena, int, int threads) const override {
    arena.take(threads, table_.inputs);
  }

  void run(Step& step, Arena arena, bool) const override {
    const Rows looked_up = arena.take(step.threads.size(), table_.inputs);
    const float projected_scale = 1.0f / std::sqrt(float(proj_.inputs));
    const float table_scale = std::sqrt(float(norm_.size));
    step.take_input(step.residual_from(0), proj_);
    step.linear_into(proj_, step.layer_inputs());
    step.for_each_row([&](int row, int thread) {
      float* inputs = row_of(step.layer_inputs(), row);
      for (int i = 0; i < table_.inputs; i++) inputs[i] *= projected_scale;
      for (int i = 0; i < table_.inputs; i += norm_.size) {
        step.rms_norm_in_place(norm_, inputs + i, thread);
      }
      float* own = row_of(looked_up, thread);
      table_.get_row(step.kernels, step.token(row).id, own);
      for (int i = 0; i < table_.inputs; i++) {
        inputs[i] = (inputs[i] + own[i] * table_scale) * std::sqrt(0.5f);
      }
    });
  }

 private:
  const Matrix& table_;
  const Matrix& proj_;
  const Norm norm_;
};

class LayerInput final : public Layer {
 public:
  LayerInput(const Spec& spec, LayerResources& resources)
      : gate_(resources.weights.add_stacked({spec["gate_proj"]})),
        proj_(resources.weights.add_stacked({spec["proj"]})),
        first_input_(spec["index"].integer() * gate_.outputs),
        activation_(activation_of(spec)),
        output_(spec, resources) {
    resources.require_hidden({gate_.inputs, proj_.outputs});
    require(proj_.inputs == gate_.outputs && first_input_ >= 0 &&
                first_input_ + gate_.outputs <= resources.layer_inputs,
            "a block does not fit the per-layer embeddings");
  }

  void measure(Arena& arena, int rows, int) const override {
    arena.take(rows, gate_.outputs);
    output_.take_buffer(arena, rows);
  }

  void run(Step& step, Arena arena, bool) const override {
    const Rows gated = arena.take(step.rows(), gate_.outputs);
    step.take_input(step.residual_from(0), gate_);
    step.linear(gate_, [&](Strip strip) {
      step.kernels.activate(activation_, strip.values, strip.columns);
      const float* inputs = strip.place_in(step.layer_inputs()) + first_input_;
      float* out = strip.place_in(gated);
      for (int i = 0; i < strip.columns; i++) out[i] = strip.values[i] * inputs[i];
    });
    output_.add_product(step, gated, proj_, output_.take_buffer(arena, step.rows()));
  }

 private:
  const Matrix& gate_;
  const Matrix& proj_;
  const int first_input_;
  const Activation activation_;
  const LayerOutput output_;
};

class Rescale final : public Layer {
 public:
  Rescale(const Spec& spec, LayerResources& resources)
      : scalar_(resources.weights.add_floats(spec["scalar"], 1)), hidden_(resources.hidden) {}

  void measure(Arena&, int, int) const override {}
  void run(Step& step, Arena, bool) const override { step.scale_residual(*scalar_, hidden_); }

 private:
  const float* const scalar_;
  const int hidden_;
};

}  // namespace

std::unique_ptr<Layer> make_layer_inputs(const Spec& spec, LayerResources& resources) {
  return std::make_unique<LayerInputs>(spec, resources);
}

std::unique_ptr<Layer> make_layer_input(const Spec& spec, LayerResources& resources) {
  return std::make_unique<LayerInput>(spec, resources);
}

std::unique_ptr<Layer> make_rescale(const Spec& spec, LayerResources& resources) {
  return std::make_unique<Rescale>(spec, resources);
}

}  // namespace partywall
