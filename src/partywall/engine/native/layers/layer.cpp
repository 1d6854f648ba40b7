#include "layers/layer.hpp"

namespace partywall {

LayerResources::LayerResources(Weights weights, const LinearSpec& embedding, size_t f16_per_page)
    : weights(std::move(weights)),
      hidden(embedding.inputs),
      vocabulary(embedding.outputs),
      f16_per_page(f16_per_page) {}

StatePlace LayerResources::claim_state(size_t f16_count) {
  claims_++;
  used_ += f16_count;
  require(used_ <= f16_per_page, "the layers' state does not fit in a page");
  return {0, used_ - f16_count};
}

StatePlace LayerResources::claim_side_state(size_t f16_count, int lookback, bool recurrent) {
  require(f16_count <= f16_per_page, "a block of state does not fit in a page");
  require(!side.pages || side.recurrent == recurrent, "a window cannot go with recurrent state");
  if (!side.pages || used_of_side_page_ + f16_count > f16_per_page) {
    side.pages++;
    used_of_side_page_ = 0;
  }
  claims_++;
  side.lookback = std::max(side.lookback, lookback);
  side.recurrent = recurrent;
  used_of_side_page_ += f16_count;
  return {side.pages, used_of_side_page_ - f16_count};
}

size_t LayerResources::claim_rope(const std::vector<double>& wanted) {
  const size_t first =
      std::ranges::search(rope_frequencies, wanted).begin() - rope_frequencies.begin();
  if (first == rope_frequencies.size()) {
    rope_frequencies.insert(rope_frequencies.end(), wanted.begin(), wanted.end());
  }
  return first;
}

void LayerResources::require_hidden(std::initializer_list<int> sizes) const {
  for (const int size : sizes) require(size == hidden, "a layer does not fit the hidden size");
}

LayerOutput::LayerOutput(const Spec& layer, LayerResources& resources)
    : hidden_(resources.hidden),
      norm_(resources.weights.add_optional_norm(layer["post_norm"])),
      multiplier_(layer["multiplier"].real()) {
  if (norm_) resources.require_hidden({norm_->size});
}

void LayerOutput::add_product(Step& step, Rows in, const Matrix& matrix, Rows buffer) const {
  if (!norm_) return step.add_to_residual(in, matrix, multiplier_);
  step.take_input(in, matrix);
  step.linear_into(matrix, buffer);
  step.for_each_row([&](int row, int thread) { add(step, row, row_of(buffer, row), thread); });
}

void LayerOutput::finish(const Step& step, float* result, int thread) const {
  if (norm_) step.rms_norm_in_place(*norm_, result, thread);
  for (int i = 0; i < hidden_; i++) result[i] *= multiplier_;
}

void LayerOutput::add(const Step& step, int row, float* result, int thread) const {
  finish(step, result, thread);
  float* residual = step.residual_from(row).data;
  for (int i = 0; i < hidden_; i++) residual[i] += result[i];
}

Activation activation_of(const Spec& layer) {
  const std::string& name = layer["activation"].text;
  require(name == "silu" || name == "gelu_tanh", "the CPU back end has no such activation");
  return name == "silu" ? Activation::silu : Activation::gelu_tanh;
}

}  // namespace partywall
