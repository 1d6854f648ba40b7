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

// One that can hold both.
Packing widest(Packing a, Packing b) {
  if (a.scheme != b.scheme) return {};
  return {a.scheme, std::max(a.bits, b.bits), std::min(a.group, b.group), a.offsets || b.offsets};
}

}  // namespace

Packing packing_from(const Spec& spec) {
  const std::string& scheme = spec["scheme"].text;
  const int bits = spec["bits"].integer();
  if (scheme == "fixed" && (bits == 8 || bits == 16)) return {Scheme::fixed, bits};
  if (scheme == "reduced" && bits == 8) return {Scheme::reduced, bits};
  require(bits == 4 || bits == 8, "no kernel takes such a packing");
  if (scheme == "rotated") return {Scheme::rotated, bits};
  const int group = spec["group"].integer();
  require(scheme == "grouped" && (group == 16 || group == 32), "no kernel takes such a packing");
  return {Scheme::grouped, bits, group, spec["offsets"].flag()};
}

void Weights::Unmap::operator()(void* address) const { munmap(address, bytes); }

Weights::Weights(const Kernels& kernels, const Spec& packings)
    : kernels_(kernels), memory_(nullptr, Unmap{0}) {
  for (const Spec& pair : packings.items) {
    packings_[pair.items.at(0).text] = packing_from(pair.items.at(1));
  }
}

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
  Matrix& matrix = add_matrix(outputs, parts);
  int offset = 0;
  for (const LinearSpec& part : parts) {
    place_linear(part, matrix, offset, false);
    offset += part.outputs;
  }
  return matrix;
}

const Matrix& Weights::add_interleaved(const LinearSpec& first, const LinearSpec& second) {
  require(first.outputs == second.outputs, "a gate and its values differ in size");
  Matrix& matrix = add_matrix(2 * padded(first.outputs), {first, second});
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

Matrix& Weights::add_matrix(int outputs, std::initializer_list<LinearSpec> parts) {
  const int inputs = parts.begin()->inputs;
  require(inputs > 0, "a matrix is empty");
  widest_input_ = std::max(widest_input_, inputs);
  std::optional<Packing> packing;
  for (const LinearSpec& part : parts) {
    const auto own = packings_.find(part.name + ".weight");
    require(own != packings_.end(), "a matrix has no packing");
    packing = widest(own->second, packing.value_or(own->second));
  }
  require(packing->scheme != Scheme::grouped || inputs % 32 == 0, "a row ends within a group");
  return matrices_.emplace_back(Matrix{nullptr, outputs, inputs, *packing});
}

const Weights::Placement& Weights::placement_of(const std::string& tensor) const {
  const auto found = placements_.find(tensor);
  require(found != placements_.end(), "no layer uses it");
  return found->second;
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
  const Placement& placement = placement_of(tensor);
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
  require(matrix.packing.scheme != Scheme::grouped, "it was declared as quantised");
  std::vector<float> row(padded(columns));
  for (int r = 0; r < rows; r++) {
    std::fill(std::copy_n(values + size_t(r) * columns, columns, row.begin()), row.end(), 0.0f);
    require_moderate(row);
    matrix.set_row(kernels_, placement.place_of(first_row + r), row.data());
  }
}

void Weights::load(const std::string& tensor, int first_row, QuantisedRow first, int rows,
                   int columns) {
  const DefaultFloatMode mode;
  const Placement& placement = placement_of(tensor);
  const size_t count = size_t(rows) * columns;
  require(columns % kLanes == 0, "its shape is wrong");
  require_moderate({first.scales, count / kLanes});
  require_moderate({first.offsets, count / kLanes});
  Matrix* matrix = placement.matrix;
  if (!matrix || matrix->packing.scheme != Scheme::grouped) {
    std::vector<float> values(count);
    for (size_t i = 0; i < count; i++) {
      values[i] = first.codes[i] * first.scales[i / kLanes] + first.offsets[i / kLanes];
    }
    return load(tensor, first_row, values.data(), rows, columns);
  }
  require(first_row >= 0 && rows <= placement.size - first_row && columns == matrix->inputs,
          "its shape is wrong");
  for (int r = 0; r < rows; r++) {
    const size_t at = size_t(r) * columns;
    matrix->set_row(placement.place_of(first_row + r),
                    {first.codes + at, first.scales + at / kLanes, first.offsets + at / kLanes});
  }
}

}  // namespace partywall
