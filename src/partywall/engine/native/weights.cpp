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

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

void Weights::Unmap::operator()(void* address) const { munmap(address, bytes); }

Weights::Weights(const Kernels& kernels, bool byte_weights)
    : kernels_(kernels), byte_weights_(byte_weights), memory_(nullptr, Unmap{0}) {}

Norm Weights::add_norm(const NormSpec& spec) {
  float* norm_weight = add_vector(spec.size);
  place(spec.name + ".weight", {nullptr, norm_weight, spec.size, 0, false});
  return {norm_weight, spec.size, spec.epsilon};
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
  Matrix& matrix = add_matrix(outputs, parts.begin()->inputs);
  int offset = 0;
  for (const LinearSpec& part : parts) {
    place_linear(part, matrix, offset, false);
    offset += part.outputs;
  }
  return matrix;
}

const Matrix& Weights::add_interleaved(const LinearSpec& first, const LinearSpec& second) {
  require(first.outputs == second.outputs, "a gate and its values differ in size");
  Matrix& matrix = add_matrix(2 * padded(first.outputs), first.inputs);
  place_linear(first, matrix, 0, true);
  place_linear(second, matrix, kLanes, true);
  return matrix;
}

float* Weights::add_vector(int size) {
  require(size > 0, "a vector is empty");
  return vectors_.emplace_back(padded(size)).data();
}

Matrix& Weights::add_matrix(int outputs, int inputs) {
  require(inputs > 0, "a matrix is empty");
  widest_input_ = std::max(widest_input_, inputs);
  return matrices_.emplace_back(Matrix{nullptr, outputs, inputs, byte_weights_});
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
  if (placement.vector) {
    require(first_row == 0 && rows == 1 && columns == placement.size, "its shape is wrong");
    require_moderate({values, size_t(columns)});
    for (int i = 0; i < columns; i++) placement.vector[placement.place_of(i)] = values[i];
    return;
  }
  Matrix& matrix = *placement.matrix;
  require(first_row >= 0 && rows <= placement.size - first_row && columns == matrix.inputs,
          "its shape is wrong");
  const Operand operand = byte_weights_ ? Operand::byte_weight : Operand::weight;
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
