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
constexpr int kTaskPanels = 4;
constexpr int kTaskColumns = kTaskPanels * kLanes;
constexpr int kElementwiseRows = 8;

inline float* row_of(Rows rows, int row) { return rows.data + size_t(row) * rows.stride; }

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
  size_t used() const { return used_; }

 private:
  float* base_;
  size_t used_ = 0;
};

// The scratch that lasts for a whole step. Each layer cuts its own from what follows.
struct StepBuffers {
  StepBuffers(Arena& arena, int rows, int threads, int hidden, int widest_input, int rope_pairs);

  Rows residual;    // [row][hidden]
  Rows operands;    // [row][slots], the input of the next product, in fixed point
  Rows rope_table;  // [row][2][rope pair], cosines and then sines
  Rows per_thread;  // [thread][hidden], or [thread][kTaskRows][kTaskColumns]
};

// One token of the batch.
struct BatchRow {
  int32_t id;
  int position;
  uint16_t* const* pages;  // its sequence's, already checked
  bool wants_logits;
};

// Consecutive rows of one sequence.
struct RowRange {
  int first;
  int count;
};

// Some finished columns of one row of a product.
struct Strip {
  const float* values;
  int row;
  int column;
  int columns;
};

class Step {
 public:
  Step(const Kernels& kernels, ThreadPool& threads, std::vector<BatchRow> tokens,
       StepBuffers buffers)
      : kernels(kernels), threads(threads), tokens_(std::move(tokens)), buffers_(buffers) {}

  int rows() const { return int(tokens_.size()); }
  const BatchRow& token(int row) const { return tokens_[row]; }
  Rows residual_from(int row) const {
    return {row_of(buffers_.residual, row), buffers_.residual.stride};
  }
  const float* cosines(int row) const { return row_of(buffers_.rope_table, row); }
  const float* sines(int row) const { return cosines(row) + rope_pairs_; }

  // Starts the residual stream, and fills the RoPE table.
  void embed(const Matrix& embedding, std::span<const double> rope_frequencies);

  // Adds row index_of(row) of a table to each row of the residual stream.
  template <class Index>
  void add_embedding(const Matrix& table, const Index& index_of) {
    for_each_row([&](int row, int thread) {
      float* added = row_of(buffers_.per_thread, thread);
      table.get_row(index_of(row), added);
      float* residual = row_of(buffers_.residual, row);
      for (int i = 0; i < table.inputs; i++) residual[i] += added[i];
    });
  }

  // Makes the normalised residual stream the input of the next product.
  void rms_norm(const Norm& norm);

  // Normalises the residual stream in place, and makes it the input of the next product.
  void layer_norm(const Norm& norm);

  // Makes `in`, [row][columns], the input of the next product.
  void take_input(Rows in, int columns);

  // Multiplies that input by a matrix, and calls finish(Strip) on each part of the result while
  // it is still in the nearest cache.
  template <class Finish>
  void linear(const Matrix& matrix, const Finish& finish) {
    const int row_blocks = blocks_of(rows(), kTaskRows);
    const int column_blocks = blocks_of(matrix.panel_count(), kTaskPanels);
    threads.run(row_blocks * column_blocks, [&](int task, int thread) {
      const int first_row = task % row_blocks * kTaskRows;
      const int height = std::min(kTaskRows, rows() - first_row);
      const int column = task / row_blocks * kTaskColumns;
      const int columns = std::min(kTaskColumns, matrix.outputs - column);
      const Rows out{row_of(buffers_.per_thread, thread), kTaskColumns};
      kernels.matmul({row_of(buffers_.operands, first_row), buffers_.operands.stride}, height,
                     matrix.panels(column / kLanes, blocks_of(columns, kLanes)), out);
      for (int r = 0; r < height; r++) {
        float* values = row_of(out, r);
        if (matrix.bias) {
          for (int i = 0; i < columns; i++) values[i] += matrix.bias[column + i];
        }
        finish(Strip{values, first_row + r, column, columns});
      }
    });
  }

  // `out` is [row][matrix.outputs].
  void linear_into(const Matrix& matrix, Rows out);

  // Adds the product of `in`, [row][matrix.inputs], and the matrix to the residual stream.
  void add_to_residual(Rows in, const Matrix& matrix);

  // Drops the rows that give no logits, from the step and from one buffer of the caller's.
  void keep_only_logit_rows(Rows buffer);

  // Calls work(row, thread) for every row.
  template <class Work>
  void for_each_row(const Work& work) {
    threads.run(blocks_of(rows(), kElementwiseRows), [&](int task, int thread) {
      const int end = std::min(rows(), (task + 1) * kElementwiseRows);
      for (int row = task * kElementwiseRows; row < end; row++) work(row, thread);
    });
  }

  const Kernels& kernels;
  ThreadPool& threads;

 private:
  std::vector<BatchRow> tokens_;
  const StepBuffers buffers_;
  size_t rope_pairs_ = 0;
};

}  // namespace partywall
