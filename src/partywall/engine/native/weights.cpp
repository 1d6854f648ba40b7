#include "weights.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <span>
#include <stdexcept>

#include "functions.hpp"

namespace partywall {
namespace {

void require_moderate(std::span<const float> values) {
  int others = 0;
  for (const float value : values) others += !(std::abs(value) < 0x1p40f);
  require(others == 0, "it holds a value that is infinite, NaN or too large");
}

}  // namespace

void Weights::Unmap::operator()(void* address) const { munmap(address, bytes); }

Weights::Weights(const Kernels& kernels, bool byte_weights)
    : kernels_(kernels), byte_weights_(byte_weights), memory_(nullptr, Unmap{0}) {}

Norm Weights::add_norm(const NormSpec& spec) {
  if (spec.name.empty()) return add_constant_norm(spec.size, spec.epsilon, 1);
  const std::string tensor = spec.name + ".weight";
  if (!placements_.contains(tensor)) {
    place(tensor, {nullptr, add_vector(spec.size), spec.size, 0, false});
  }
  const Placement& placed = placements_.at(tensor);
  widest_input_ = std::max(widest_input_, spec.size);
  require(placed.vector && placed.size == spec.size, "two layers name the same tensor");
  return {placed.vector, spec.size, spec.epsilon};
}

std::optional<Norm> Weights::add_optional_norm(const Spec& spec) {
  return spec ? std::optional(add_norm(spec)) : std::nullopt;
}

Norm Weights::add_constant_norm(int size, float epsilon, float weight) {
  float* norm_weight = add_vector(size);
  std::fill_n(norm_weight, size, weight);
  widest_input_ = std::max(widest_input_, size);
  return {norm_weight, size, epsilon};
}

Norm Weights::add_layer_norm(const NormSpec& spec) {
  Norm norm = add_norm(spec);
  float* bias = add_vector(spec.size);
  place(spec.name + ".bias", {nullptr, bias, spec.size, 0, false});
  norm.bias = bias;
  return norm;
}

const Matrix& Weights::add_stacked(std::initializer_list<LinearSpec> parts) {
  int outputs = 0;
  for (const LinearSpec& part : parts) outputs += part.outputs;
  Matrix& matrix = add_matrix(outputs, *parts.begin());
  int offset = 0;
  for (const LinearSpec& part : parts) {
    place_linear(part, matrix, offset, false);
    offset += part.outputs;
  }
  return matrix;
}

const Matrix& Weights::add_interleaved(const LinearSpec& first, const LinearSpec& second) {
  require(first.outputs == second.outputs, "a gate and its values differ in size");
  Matrix& matrix = add_matrix(2 * padded(first.outputs), first);
  place_linear(first, matrix, 0, true);
  place_linear(second, matrix, kLanes, true);
  return matrix;
}

const float* Weights::add_floats(const Spec& spec, int size) {
  float* vector = add_vector(size);
  place(spec["name"].text, {nullptr, vector, size, 0, false});
  return vector;
}

const float* Weights::add_transposed(const Spec& spec, int rows, int columns) {
  float* vector = add_vector(columns * padded(rows));
  place(spec["name"].text, {nullptr, vector, rows, 0, false, columns});
  return vector;
}

float* Weights::add_vector(int size) {
  require(size > 0, "a vector is empty");
  return vectors_.emplace_back(padded(size)).data();
}

Matrix& Weights::add_matrix(int outputs, const LinearSpec& first) {
  require(first.inputs > 0, "a matrix is empty");
  widest_input_ = std::max(widest_input_, first.inputs);
  const bool bytes = byte_weights_ && !first.keeps_16_bits;
  return matrices_.emplace_back(Matrix{nullptr, outputs, first.inputs, bytes});
}

void Weights::place(const std::string& tensor, Placement placement) {
  require(placements_.emplace(tensor, placement).second, "two layers name the same tensor");
}

void Weights::place_linear(const LinearSpec& spec, Matrix& matrix, int offset, bool interleaved) {
  require(spec.outputs > 0 && spec.inputs == matrix.inputs, "a projection has the wrong size");
  place(spec.name + ".weight", {&matrix, nullptr, spec.outputs, offset, interleaved});
  if (!spec.bias) return;
  if (!matrix.bias) matrix.bias = add_vector(matrix.outputs);
  place(spec.name + ".bias", {nullptr, matrix.bias, spec.outputs, offset, interleaved});
}

void Weights::allocate() {
  // One mapping, in the order of use, lets a step stream it in huge pages.
  size_t bytes = 0;
  for (const Matrix& matrix : matrices_) bytes += matrix.word_count() * sizeof(uint32_t);
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) throw std::bad_alloc();
  memory_ = {address, Unmap{bytes}};
#ifdef MADV_HUGEPAGE
  madvise(address, bytes, MADV_HUGEPAGE);
#endif
  auto* next = static_cast<uint32_t*>(address);
  for (Matrix& matrix : matrices_) {
    matrix.words = next;
    next += matrix.word_count();
  }
}

void Weights::load(const std::string& tensor, int first_row, const float* values, int rows,
                   int columns) {
  const DefaultFloatMode mode;
  const auto found = placements_.find(tensor);
  require(found != placements_.end(), "no layer uses it");
  const Placement& placement = found->second;
  const bool rows_fit = first_row >= 0 && rows <= placement.size - first_row;
  if (placement.transposed_columns) {
    require(rows_fit && columns == placement.transposed_columns, "its shape is wrong");
    require_moderate({values, size_t(rows) * columns});
    for (int i = 0; i < rows * columns; i++) {
      placement.vector[i % columns * padded(placement.size) + first_row + i / columns] = values[i];
    }
    return;
  }
  if (placement.vector) {
    require(first_row == 0 && rows == 1 && columns == placement.size, "its shape is wrong");
    require_moderate({values, size_t(columns)});
    for (int i = 0; i < columns; i++) placement.vector[placement.place_of(i)] = values[i];
    return;
  }
  Matrix& matrix = *placement.matrix;
  require(rows_fit && columns == matrix.inputs, "its shape is wrong");
  const Operand operand = matrix.bytes ? Operand::byte_weight : Operand::weight;
  std::vector<float> row(padded(columns));
  std::vector<float> slots(slots_for(columns));
  for (int r = 0; r < rows; r++) {
    std::copy_n(values + size_t(r) * columns, columns, row.begin());
    require_moderate(row);
    kernels_.to_fixed_point(row.data(), columns, operand, slots.data());
    matrix.set_row(placement.place_of(first_row + r), slots.data());
  }
}

}  // namespace partywall
