// A step is one pass of a model over a batch. Step owns the batch's residual stream, and has the
// operations that all layers share. Each works row by row, so no row can affect another.
#pragma once

#include <algorithm>
#include <span>

#include "pages.hpp"
#include "thread_pool.hpp"
#include "weights.hpp"

namespace partywall {

// A task's share of an operation. These sizes affect only speed.
constexpr int kTaskRows = 48;
constexpr int kTaskColumns = kBandOutputs;
constexpr int kElementwiseRows = 8;

inline float* row_of(Rows rows, int row) { return rows.data + size_t(row) * rows.stride; }

inline void zero_padding(float* values, int count) {
  std::fill(values + count, values + padded(count), 0.0f);
}

// Cuts buffers out of scratch memory. With a null base it only measures.
class Arena {
 public:
  explicit Arena(float* base) : base_(base) {}

  Rows take(int rows, int columns) {
    // An odd number of cache lines keeps neighbouring rows out of each other's cache sets.
    const Rows taken{base_ ? base_ + used_ : nullptr, size_t(padded(columns) | kLanes)};
    used_ += rows * taken.stride;
    return taken;
  }
  template <class Element>
  Element* take_array(int count) {
    return reinterpret_cast<Element*>(take(1, blocks_of(count * sizeof(Element), 4)).data);
  }
  size_t used() const { return used_; }

 private:
  float* base_;
  size_t used_ = 0;
};

// The widths of a step's rows.
struct StepShape {
  int hidden;
  int widest_input;
  int rope_pairs = 0;
  int layer_inputs = 0;
};

// The scratch that lasts for a whole step. Each layer cuts its own from what follows.
struct StepBuffers {
  StepBuffers(Arena& arena, int rows, int threads, StepShape shape);

  Rows residual;      // [row][hidden]
  Rows operands;      // [row][slots], the input of the next product
  Rows rope_table;    // [row][2][rope pair], cosines and then sines
  Rows layer_inputs;  // [row][block][input], if the model has those
  Rows per_thread;    // [thread][widest input], or [thread][kTaskRows][kTaskColumns]
};

// One token of the batch.
struct BatchRow {
  int32_t id;
  int position;
  const PageAddresses* pages;  // its sequence's, already checked
  bool wants_logits;
  uint64_t owner = kNoOwner;
};

// Consecutive rows of one sequence.
struct RowRange {
  int first;
  int count;
};

// Some finished columns of one row of a product.
struct Strip {
  float* values;
  int row;
  int column;
  int columns;

  float* place_in(Rows out) const { return row_of(out, row) + column; }
};

// One of several products of the same size: some rows of the operands, and their matrix.
struct Product {
  RowRange rows;
  const Matrix* matrix;
};

class Step {
 public:
  Step(const Kernels& kernels, ThreadPool& threads, std::vector<BatchRow> tokens,
       StepBuffers buffers)
      : kernels(kernels), threads(threads), tokens_(std::move(tokens)), buffers_(buffers) {}

  int rows() const { return int(tokens_.size()); }
  const BatchRow& token(int row) const { return tokens_[row]; }
  bool has_several_owners() const {
    return std::ranges::any_of(tokens_, [&](auto& one) { return one.owner != tokens_[0].owner; });
  }
  Rows residual_from(int row) const {
    return {row_of(buffers_.residual, row), buffers_.residual.stride};
  }
  Rows operands() const { return buffers_.operands; }
  Rows layer_inputs() const { return buffers_.layer_inputs; }
  const float* cosines(int row) const { return row_of(buffers_.rope_table, row); }
  const float* sines(int row) const { return cosines(row) + rope_pairs_; }

  // Starts the residual stream, and fills the RoPE table.
  void embed(const Matrix& embedding, std::span<const double> rope_frequencies);

  // Adds row index_of(row) of a table to each row of the residual stream.
  template <class Index>
  void add_embedding(const Matrix& table, const Index& index_of) {
    for_each_row([&](int row, int thread) {
      float* added = row_of(buffers_.per_thread, thread);
      table.get_row(kernels, index_of(row), added);
      float* residual = row_of(buffers_.residual, row);
      for (int i = 0; i < table.inputs; i++) residual[i] += added[i];
    });
  }

  void scale_residual(float multiplier, int columns);

  // Makes the normalised residual stream the input of products with this matrix, and with any other
  // that takes the same operand.
  void rms_norm(const Norm& norm, const Matrix& next);
  // The same, unless the last call has left what `next` takes. The stream must not have changed.
  void keep_rms_norm(const Norm& norm, const Matrix& next);

  // Normalises the residual stream in place, and makes it the operand of fixed-point products.
  void layer_norm(const Norm& norm);

  // Makes `in`, [row][next.inputs], the input of the next product.
  void take_input(Rows in, const Matrix& next);

  // These two take values that need no padding, such as one head among a row's, and run in a task.
  void rms_norm_in_place(const Norm& norm, float* values, int thread) const;
  void to_operand(const float* values, const Matrix& next, float* slots, int thread) const;

  // Multiplies that input by a matrix, and calls finish(Strip) on each part of the result while
  // it is still in the nearest cache.
  template <class Finish>
  void linear(const Matrix& matrix, const Finish& finish) {
    require(matrix.operand() == operand_, "a product's input was made for another packing");
    const int row_blocks = blocks_of(rows(), kTaskRows);
    threads.run_in_stretches(row_blocks * matrix.band_count(), [&](int task, int thread) {
      const int first = task % row_blocks * kTaskRows;
      const Product part{{first, std::min(kTaskRows, rows() - first)}, &matrix};
      multiply(buffers_.operands, part, task / row_blocks, thread, finish);
    });
  }

  // The same for several matrices at once. None may have more rows of `operands` than the step.
  template <class Finish>
  void grouped_linear(Rows operands, std::span<const Product> products, const Finish& finish) {
    if (products.empty()) return;
    const int blocks = products[0].matrix->band_count();
    threads.run_in_stretches(int(products.size()) * blocks, [&](int task, int thread) {
      auto [left, matrix] = products[task / blocks];
      for (int parts = blocks_of(left.count, kTaskRows); parts > 0; parts--) {
        const int height = blocks_of(left.count, parts);
        multiply(operands, {{left.first, height}, matrix}, task % blocks, thread, finish);
        left = {left.first + height, left.count - height};
      }
    });
  }

  // `out` is [row][matrix.outputs].
  void linear_into(const Matrix& matrix, Rows out);

  // Adds the product of `in`, [row][matrix.inputs], and the matrix to the residual stream.
  void add_to_residual(Rows in, const Matrix& matrix, float multiplier = 1);

  // Drops the rows that give no logits, from the step and from one buffer of the caller's.
  void keep_only_logit_rows(Rows buffer);

  // The rows of each sequence, cut into ranges of at most `longest`.
  std::vector<RowRange> ranges(int longest) const;

  // Calls work(row, thread) for every row.
  template <class Work>
  void for_each_row(const Work& work) {
    // A step of a few drafts is shared out too. One row alone is not worth the hand-off.
    const int each = std::clamp(blocks_of(rows(), threads.size()), 2, kElementwiseRows);
    threads.run(blocks_of(rows(), each), [&](int task, int thread) {
      const int end = std::min(rows(), (task + 1) * each);
      for (int row = task * each; row < end; row++) work(row, thread);
    });
  }

  const Kernels& kernels;
  ThreadPool& threads;

 private:
  template <class Finish>
  void multiply(Rows operands, Product part, int band, int thread, const Finish& finish) {
    const Matrix& matrix = *part.matrix;
    const int column = band * kTaskColumns;
    const int columns = std::min(kTaskColumns, matrix.outputs - column);
    const Rows out{row_of(buffers_.per_thread, thread), kTaskColumns};
    kernels.matmul({row_of(operands, part.rows.first), operands.stride}, part.rows.count,
                   matrix.band(band), out);
    for (int r = 0; r < part.rows.count; r++) {
      float* values = row_of(out, r);
      if (matrix.bias) {
        for (int i = 0; i < columns; i++) values[i] += matrix.bias[column + i];
      }
      finish(Strip{values, part.rows.first + r, column, columns});
    }
  }

  float* padded_copy(const float* values, int count, int thread) const;
  // The padding of `values` must be zero.
  void write_operand(const float* values, const Matrix& next, float* slots, int thread) const;

  std::vector<BatchRow> tokens_;
  const StepBuffers buffers_;
  size_t rope_pairs_ = 0;
  Operand operand_ = Operand::fixed;
  std::optional<Norm> operand_norm_;
};

}  // namespace partywall
