#include "step.hpp"

#include "functions.hpp"

namespace partywall {

StepBuffers::StepBuffers(Arena& arena, int rows, int threads, int hidden, int widest_input,
                         int rope_pairs)
    : residual(arena.take(rows, hidden)),
      operands(arena.take(rows, slots_for(widest_input))),
      rope_table(arena.take(rows, 2 * rope_pairs)),
      per_thread(arena.take(threads, std::max(hidden, std::min(rows, kTaskRows) * kTaskColumns))) {}

void Step::embed(const Matrix& embedding, std::span<const double> rope_frequencies) {
  rope_pairs_ = rope_frequencies.size();
  for_each_row([&](int row, int) {
    embedding.get_row(tokens_[row].id, row_of(buffers_.residual, row));
    float* table = row_of(buffers_.rope_table, row);
    for (size_t pair = 0; pair < rope_pairs_; pair++) {
      const Rotation rotation = rotation_by(tokens_[row].position * rope_frequencies[pair]);
      table[pair] = rotation.cosine;
      table[rope_pairs_ + pair] = rotation.sine;
    }
  });
}

void Step::rms_norm(const Norm& norm) {
  for_each_row([&](int row, int thread) {
    float* normalized = row_of(buffers_.per_thread, thread);
    kernels.rms_norm(row_of(buffers_.residual, row), norm.norm_weight, norm.size, norm.epsilon,
                     normalized);
    kernels.to_fixed_point(normalized, norm.size, Operand::activation,
                           row_of(buffers_.operands, row));
  });
}

void Step::layer_norm(const Norm& norm) {
  for_each_row([&](int row, int) {
    float* residual = row_of(buffers_.residual, row);
    kernels.layer_norm(residual, norm.norm_weight, norm.bias, norm.size, norm.epsilon);
    kernels.to_fixed_point(residual, norm.size, Operand::activation,
                           row_of(buffers_.operands, row));
  });
}

void Step::take_input(Rows in, int columns) {
  for_each_row([&](int row, int) {
    float* values = row_of(in, row);
    std::fill(values + columns, values + padded(columns), 0.0f);
    kernels.to_fixed_point(values, columns, Operand::activation, row_of(buffers_.operands, row));
  });
}

void Step::linear_into(const Matrix& matrix, Rows out) {
  linear(matrix, [&](Strip strip) {
    std::copy_n(strip.values, strip.columns, row_of(out, strip.row) + strip.column);
  });
}

void Step::add_to_residual(Rows in, const Matrix& matrix) {
  take_input(in, matrix.inputs);
  linear(matrix, [&](Strip strip) {
    float* residual = row_of(buffers_.residual, strip.row) + strip.column;
    for (int i = 0; i < strip.columns; i++) residual[i] += strip.values[i];
  });
}

void Step::keep_only_logit_rows(Rows buffer) {
  int kept = 0;
  for (int row = 0; row < rows(); row++) {
    if (!tokens_[row].wants_logits) continue;
    if (kept < row) {
      for (const Rows moved : {buffers_.residual, buffer}) {
        std::copy_n(row_of(moved, row), moved.stride, row_of(moved, kept));
      }
    }
    kept++;
  }
  std::erase_if(tokens_, [](const BatchRow& token) { return !token.wants_logits; });
}

}  // namespace partywall
