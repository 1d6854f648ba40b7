#include "layers/mixture_of_experts.hpp"

#include "functions.hpp"

namespace partywall {

MixtureOfExperts::MixtureOfExperts(const Spec& spec, LayerResources& resources)
    : norm_(resources.weights.add_norm(spec["norm"])),
      router_(spec["router"], resources),
      activation_(activation_of(spec)),
      routed_norm_(resources.weights.add_optional_norm(spec["routed_norm"])),
      output_(spec, resources) {
  resources.require_hidden({norm_.size, routed_norm_.value_or(norm_).size});
  for (const Spec& expert : spec["experts"].items) {
    experts_.emplace_back(expert, resources);
    const Expert &first = experts_[0], &last = experts_.back();
    require(last.down.inputs == first.down.inputs && last.down.operand() == first.down.operand() &&
                last.gate_up.operand() == first.gate_up.operand(),
            "experts differ in size or packing");
  }
  require(int(experts_.size()) == router_.experts(), "a router does not fit its experts");
  if (const Spec& shared = spec["shared"]) shared_.emplace(shared, resources);
  if (const Spec& gate = spec["shared_gate"]) {
    shared_gate_ = &resources.weights.add_stacked({gate});
    require(shared_gate_->inputs == norm_.size && shared_gate_->outputs == 1,
            "a shared expert's gate has the wrong size");
  }
}

MixtureOfExperts::Buffers MixtureOfExperts::take_buffers(Arena& arena, int rows,
                                                         int threads) const {
  const int routes = rows * router_.top_k();
  const int slots = routes + std::min(routes, router_.experts());
  const int hidden = norm_.size;
  const int intermediate = experts_[0].down.inputs;
  return {router_.take_buffers(arena, rows, threads),
          arena.take_array<int32_t>(router_.experts()),
          arena.take_array<Product>(router_.experts()),
          arena.take(slots, slots_for(std::max(hidden, intermediate))),
          arena.take(slots, intermediate),
          arena.take(slots, hidden),
          arena.take(shared_ ? rows : 0, hidden),
          arena.take(rows, 1),
          arena.take(threads, hidden)};
}

void MixtureOfExperts::measure(Arena& arena, int rows, int threads) const {
  take_buffers(arena, rows, threads);
  if (shared_) shared_->measure(arena, rows, threads);
}

void MixtureOfExperts::run(Step& step, Arena arena, bool) const {
  const Buffers buffers = take_buffers(arena, step.rows(), step.threads.size());
  router_.route(step, buffers.routing);
  if (shared_gate_) {
    step.keep_rms_norm(norm_, *shared_gate_);
    step.linear_into(*shared_gate_, buffers.shared_gate);
  }
  step.keep_rms_norm(norm_, experts_[0].gate_up);
  group_by_expert(step, buffers);
  run_experts(step, buffers);
  if (shared_) shared_->run_into(step, arena, buffers.shared);
  step.for_each_row([&](int row, int thread) { add_up(step, buffers, row, thread); });
}

std::span<Route> MixtureOfExperts::routes_of(const Buffers& buffers, int row) const {
  return {buffers.routing.routes + row * router_.top_k(), size_t(router_.top_k())};
}

// A counting sort.
void MixtureOfExperts::group_by_expert(const Step& step, const Buffers& buffers) const {
  const std::span<Route> routes(buffers.routing.routes, step.rows() * router_.top_k());
  const std::span<int32_t> next(buffers.ends, experts_.size());
  std::ranges::fill(next, 0);
  for (const Route& route : routes) next[route.expert]++;
  const int busy = int(next.size() - std::ranges::count(next, 0));
  int blanks = step.has_several_owners() ? int(std::min(routes.size(), next.size())) - busy : 0;
  int slot = 0;
  for (int32_t& place : next) {
    const int rows = place;
    if (rows == 0 && blanks-- > 0) {
      std::fill_n(row_of(buffers.operands, slot++), buffers.operands.stride, 0.0f);
    }
    place = slot;
    slot += rows;
  }
  for (Route& route : routes) route.slot = next[route.expert]++;
}

template <class MatrixOf>
std::span<const Product> MixtureOfExperts::products(const Buffers& buffers,
                                                    const MatrixOf& matrix_of) const {
  size_t count = 0;
  for (int expert = 0, first = 0; expert < router_.experts(); first = buffers.ends[expert++]) {
    if (const int rows = buffers.ends[expert] - first) {
      buffers.products[count++] = {{first, rows}, &matrix_of(experts_[expert])};
    }
  }
  return {buffers.products, count};
}

void MixtureOfExperts::run_experts(Step& step, const Buffers& buffers) const {
  step.for_each_row([&](int row, int) {
    for (const Route& route : routes_of(buffers, row)) {
      std::copy_n(row_of(step.operands(), row), slots_for(norm_.size),
                  row_of(buffers.operands, route.slot));
    }
  });
  const auto gate_up = [](const Expert& expert) -> const Matrix& { return expert.gate_up; };
  step.grouped_linear(buffers.operands, products(buffers, gate_up),
                      [&](Strip strip) { gate_strip(step, activation_, strip, buffers.gated); });
  step.for_each_row([&](int row, int thread) {
    for (const Route& route : routes_of(buffers, row)) {
      step.to_operand(row_of(buffers.gated, route.slot), experts_[0].down,
                      row_of(buffers.operands, route.slot), thread);
    }
  });
  const auto down = [](const Expert& expert) -> const Matrix& { return expert.down; };
  step.grouped_linear(buffers.operands, products(buffers, down), [&](Strip strip) {
    std::copy_n(strip.values, strip.columns, strip.place_in(buffers.outputs));
  });
}

void MixtureOfExperts::add_up(const Step& step, const Buffers& buffers, int row, int thread) const {
  float* __restrict sum = row_of(buffers.sum, thread);
  const auto add = [&](const float* output, float weight) {
    step.kernels.add_multiple(output, weight, norm_.size, sum);
  };
  std::fill_n(sum, norm_.size, 0.0f);
  for (const Route& route : routes_of(buffers, row)) {
    add(row_of(buffers.outputs, route.slot), route.weight);
  }
  if (routed_norm_) step.rms_norm_in_place(*routed_norm_, sum, thread);
  if (shared_) {
    add(row_of(buffers.shared, row),
        shared_gate_ ? float(sigmoid(*row_of(buffers.shared_gate, row))) : 1);
  }
  output_.add(step, row, sum, thread);
}

std::unique_ptr<Layer> make_mixture_of_experts(const Spec& spec, LayerResources& resources) {
  return std::make_unique<MixtureOfExperts>(spec, resources);
}

}  // namespace partywall
