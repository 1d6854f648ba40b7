// Weights owns a model's parameters, and knows where each tensor of the checkpoint goes. They hold
// no tenant data, and do not change once loaded.
#pragma once

#include <deque>
#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <span>

#include "matrix.hpp"
#include "spec.hpp"

namespace partywall {

struct Norm {
  const float* norm_weight;  // [padded size]
  int size;
  float epsilon;
  const float* bias = nullptr;  // [padded size], which only a LayerNorm has

  bool operator==(const Norm&) const = default;
};

// From a Packing of engine/packing.py. Throws std::invalid_argument if no kernel takes it.
Packing packing_from(const Spec& spec);

// First everything is declared, then allocated, then loaded.
class Weights {
 public:
  // `packings` is a tuple with a pair for each matrix: its tensor's name, and its Packing.
  Weights(const Kernels& kernels, const Spec& packings);

  // Several layers may name one norm.
  Norm add_norm(const NormSpec& spec);
  std::optional<Norm> add_optional_norm(const Spec& spec);
  // A norm whose weights are all `weight`, and come from no checkpoint.
  Norm add_constant_norm(int size, float epsilon, float weight);
  Norm add_layer_norm(const NormSpec& spec);
  // One matrix for projections of the same input, whose outputs follow one another.
  const Matrix& add_stacked(std::initializer_list<LinearSpec> parts);
  // One matrix for two projections, whose outputs alternate in panels of kLanes.
  const Matrix& add_interleaved(const LinearSpec& first, const LinearSpec& second);
  // A Floats of this size.
  const float* add_floats(const Spec& spec, int size);
  // A Floats of [rows][columns], which is kept as [columns][padded rows].
  const float* add_transposed(const Spec& spec, int rows, int columns);
  // Of a product or a norm.
  int widest_input() const { return widest_input_; }

  void allocate();

  // Stores `rows` rows of a tensor, from `first_row` on. A vector is one row. Throws
  // std::invalid_argument if they do not fit or are not finite.
  void load(const std::string& tensor, int first_row, const float* values, int rows, int columns);
  // The same for rows that are already quantised, and follow one another from `first`.
  void load(const std::string& tensor, int first_row, QuantisedRow first, int rows, int columns);

  // All the matrices. They are the same bytes from every kernel set.
  std::span<std::byte> packed() {
    return {static_cast<std::byte*>(memory_.get()), memory_.get_deleter().bytes};
  }

 private:
  // Where a tensor goes: into a matrix's rows, or else into a vector's elements.
  struct Placement {
    Matrix* matrix;
    float* vector;
    int size;
    int offset;
    bool interleaved;
    int transposed_columns = 0;

    int place_of(int index) const {
      return offset + index + (interleaved ? index / kLanes * kLanes : 0);
    }
  };
  struct Unmap {
    size_t bytes;
    void operator()(void* address) const;
  };

  float* add_vector(int size);
  Matrix& add_matrix(int outputs, std::initializer_list<LinearSpec> parts);
  const Placement& placement_of(const std::string& tensor) const;
  void place(const std::string& tensor, Placement placement);
  void place_linear(const LinearSpec& spec, Matrix& matrix, int offset, bool interleaved);

  const Kernels& kernels_;
  std::map<std::string, Packing> packings_;
  int widest_input_ = 0;
  std::deque<Matrix> matrices_;  // a deque, since layers keep references into it
  std::deque<std::vector<float>> vectors_;
  std::map<std::string, Placement> placements_;
  std::unique_ptr<void, Unmap> memory_;
};

}  // namespace partywall
