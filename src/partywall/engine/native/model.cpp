#include "model.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <span>
#include <stdexcept>

#include "functions.hpp"

namespace partywall {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

Shape checked(Shape s) {
  require(std::min({s.layers, s.hidden, s.intermediate, s.heads, s.kv_heads, s.head_size,
                    s.vocabulary}) > 0 &&
              s.heads % s.kv_heads == 0 && s.turns.size() * 2 == size_t(s.head_size),
          "the model's sizes do not fit together");
  return s;
}

void require_moderate(std::span<const float> values) {
  int others = 0;
  for (const float value : values) others += !(std::abs(value) < 0x1p40f);
  require(others == 0, "it holds a value that is infinite, NaN or too large");
}

// Where a checkpoint's tensor goes: row r becomes output `offset + r`, but for `interleaved`.
struct Placement {
  Matrix* matrix;
  int rows;
  int offset = 0;
  bool interleaved = false;

  int output_of(int row) const { return offset + row + (interleaved ? row / kLanes * kLanes : 0); }
};

Placement place(Model& model, Tensor tensor, Layer& layer) {
  const Shape& s = model.shape;
  const int queries = s.heads * s.head_size, keys = s.kv_heads * s.head_size;
  switch (tensor) {
    case Tensor::embedding: return {&model.embedding, s.vocabulary};
    case Tensor::output: return {&model.output, s.vocabulary};
    case Tensor::query: return {&layer.query_key_value, queries};
    case Tensor::key: return {&layer.query_key_value, keys, queries};
    case Tensor::value: return {&layer.query_key_value, keys, queries + keys};
    case Tensor::attention_out: return {&layer.attention_out, s.hidden};
    case Tensor::gate: return {&layer.gate_up, s.intermediate, 0, true};
    case Tensor::up: return {&layer.gate_up, s.intermediate, kLanes, true};
    case Tensor::down: return {&layer.down, s.hidden};
    default: throw std::invalid_argument("it is not a matrix");
  }
}

// Empty for a matrix.
std::span<float> vector_of(Model& model, Tensor tensor, Layer& layer) {
  const Shape& s = model.shape;
  const size_t queries = s.heads * s.head_size, keys = s.kv_heads * s.head_size;
  switch (tensor) {
    case Tensor::attention_gain: return std::span(layer.attention_gain).first(s.hidden);
    case Tensor::mlp_gain: return std::span(layer.mlp_gain).first(s.hidden);
    case Tensor::final_gain: return std::span(model.final_gain).first(s.hidden);
    case Tensor::query_gain: return std::span(layer.query_gain).first(s.head_size);
    case Tensor::key_gain: return std::span(layer.key_gain).first(s.head_size);
    case Tensor::query_bias: return std::span(layer.bias).first(queries);
    case Tensor::key_bias: return std::span(layer.bias).subspan(queries, keys);
    case Tensor::value_bias: return std::span(layer.bias).subspan(queries + keys, keys);
    default: return {};
  }
}

}  // namespace

void Model::Unmap::operator()(void* address) const { munmap(address, bytes); }

Model::Model(Shape wanted, const Kernels& set, bool byte_weights)
    : shape(checked(std::move(wanted))),
      kernels(set),
      layers(shape.layers),
      final_gain(padded(shape.hidden)),
      memory_(nullptr, Unmap{0}) {
  // One mapping, in the order of use, lets a step stream it in huge pages.
  std::vector<Matrix*> matrices;
  const auto add = [&](Matrix& matrix, int outputs, int inputs) {
    matrix = {nullptr, outputs, inputs, byte_weights};
    matrices.push_back(&matrix);
  };
  for (Layer& layer : layers) {
    layer.attention_gain = layer.mlp_gain = final_gain;
    add(layer.query_key_value, (shape.heads + 2 * shape.kv_heads) * shape.head_size, shape.hidden);
    layer.query_gain = layer.key_gain = std::vector<float>(padded(shape.head_size));
    layer.bias.resize(layer.query_key_value.outputs);
    add(layer.attention_out, shape.hidden, shape.heads * shape.head_size);
    add(layer.gate_up, 2 * padded(shape.intermediate), shape.hidden);
    add(layer.down, shape.hidden, shape.intermediate);
  }
  add(output, shape.vocabulary, shape.hidden);
  if (!shape.tied) add(embedding, shape.vocabulary, shape.hidden);

  size_t bytes = 0;
  for (const Matrix* matrix : matrices) bytes += matrix->word_count() * sizeof(uint32_t);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  memory_ = {address, Unmap{bytes}};
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, MADV_HUGEPAGE);
#endif
  auto* next = static_cast<uint32_t*>(address);
  for (Matrix* matrix : matrices) {
    matrix->words = next;
    next += matrix->word_count();
  }
  if (shape.tied) embedding = output;
}

void Model::load(Tensor tensor, int layer, int first_row, const float* values, int rows,
                 int columns) {
  const DefaultFloatMode mode;
  require(layer >= 0 && layer < shape.layers, "its layer does not exist");
  if (const std::span<float> vector = vector_of(*this, tensor, layers[layer]); !vector.empty()) {
    require(first_row == 0 && rows == 1 && size_t(columns) == vector.size(), "its shape is wrong");
    std::copy_n(values, columns, vector.begin());
    return require_moderate(vector);
  }
  const Placement placement = place(*this, tensor, layers[layer]);
  require(
      first_row >= 0 && rows <= placement.rows - first_row && columns == placement.matrix->inputs,
      "its shape is wrong");
  const Operand operand = placement.matrix->bytes ? Operand::byte_weight : Operand::weight;
  std::vector<float> row(padded(columns)), slots(slots_for(columns));
  for (int r = 0; r < rows; r++) {
    std::copy_n(values + size_t(r) * columns, columns, row.begin());
    require_moderate(row);
    kernels.to_fixed_point(row.data(), columns, operand, slots.data());
    placement.matrix->set_row(placement.output_of(first_row + r), slots.data());
  }
}

}  // namespace partywall
