#include "layers/gated_mlp.hpp"

namespace partywall {

Expert::Expert(const Spec& spec, LayerResources& resources)
    : gate_up(resources.weights.add_interleaved(spec["gate_proj"], spec["up_proj"])),
      down(resources.weights.add_stacked({spec["down_proj"]})) {
  resources.require_hidden({gate_up.inputs, down.outputs});
  require(down.inputs == LinearSpec(spec["up_proj"]).outputs, "an MLP's projections do not fit");
}

GatedMlp::GatedMlp(const Spec& spec, LayerResources& resources)
    : norm_(resources.weights.add_norm(spec["norm"])),
      expert_(spec["expert"], resources),
      activation_(activation_of(spec)),
      output_(spec, resources) {
  resources.require_hidden({norm_.size});
}

void GatedMlp::measure(Arena& arena, int rows, int) const {
  arena.take(rows, expert_.down.inputs);
  output_.take_buffer(arena, rows);
}

Rows GatedMlp::run_gate(Step& step, Arena& arena) const {
  const Rows gated = arena.take(step.rows(), expert_.down.inputs);
  step.rms_norm(norm_, expert_.gate_up);
  step.linear(expert_.gate_up, [&](Strip strip) { gate_strip(step, activation_, strip, gated); });
  return gated;
}

void GatedMlp::run(Step& step, Arena arena, bool) const {
  const Rows gated = run_gate(step, arena);
  output_.add_product(step, gated, expert_.down, output_.take_buffer(arena, step.rows()));
}

void GatedMlp::run_into(Step& step, Arena arena, Rows out) const {
  step.take_input(run_gate(step, arena), expert_.down);
  step.linear_into(expert_.down, out);
  step.for_each_row([&](int row, int thread) { output_.finish(step, row_of(out, row), thread); });
}

std::unique_ptr<Layer> make_gated_mlp(const Spec& spec, LayerResources& resources) {
  return std::make_unique<GatedMlp>(spec, resources);
}

}  // namespace partywall
