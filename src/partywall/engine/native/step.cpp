#include "step.hpp"

#include "functions.hpp"

namespace partywall {

StepBuffers::StepBuffers(Arena& arena, int rows, int threads, StepShape shape)
    : residual(arena.take(rows, shape.hidden)),
      operands(arena.take(rows, slots_for(shape.widest_input))),
      rope_table(arena.take(rows, 2 * shape.rope_pairs)),
      layer_inputs(arena.take(rows, shape.layer_inputs)),
      per_thread(arena.take(
          threads, std::max(shape.widest_input, std::min(rows, kTaskRows) * kTaskColumns))) {}

void Step::embed(const Matrix& embedding, std::span<const double> rope_frequencies) {
  rope_pairs_ = rope_frequencies.size();
  for_each_row([&](int row, int) {
    embedding.get_row(kernels, tokens_[row].id, row_of(buffers_.residual, row));
    float* table = row_of(buffers_.rope_table, row);
    for (size_t pair = 0; pair < rope_pairs_; pair++) {
      const Rotation rotation = rotation_by(tokens_[row].position * rope_frequencies[pair]);
      table[pair] = rotation.cosine;
      table[rope_pairs_ + pair] = rotation.sine;
    }
  });
}

void Step::scale_residual(float multiplier, int columns) {
  for_each_row([&](int row, int) {
    float* residual = row_of(buffers_.residual, row);
    for (int i = 0; i < columns; i++) residual[i] *= multiplier;
  });
}

void Step::rms_norm(const Norm& norm, const Matrix& next) {
  operand_ = next.operand();
  operand_norm_ = norm;
  for_each_row([&](int row, int thread) {
    float* normalized = row_of(buffers_.per_thread, thread);
    kernels.rms_norm(row_of(buffers_.residual, row), norm.norm_weight, norm.size, norm.epsilon,
                     normalized);
    write_operand(normalized, next, row_of(buffers_.operands, row), thread);
  });
}

void Step::keep_rms_norm(const Norm& norm, const Matrix& next) {
  if (operand_norm_ != norm || operand_ != next.operand()) rms_norm(norm, next);
}

void Step::layer_norm(const Norm& norm) {
  operand_ = Operand::fixed;
  operand_norm_.reset();
  for_each_row([&](int row, int) {
    float* residual = row_of(buffers_.residual, row);
    kernels.layer_norm(residual, norm.norm_weight, norm.bias, norm.size, norm.epsilon);
    kernels.to_operand(residual, norm.size, operand_, row_of(buffers_.operands, row));
  });
}

void Step::take_input(Rows in, const Matrix& next) {
  operand_ = next.operand();
  operand_norm_.reset();
  for_each_row([&](int row, int thread) {
    zero_padding(row_of(in, row), next.inputs);
    write_operand(row_of(in, row), next, row_of(buffers_.operands, row), thread);
  });
}

void Step::write_operand(const float* values, const Matrix& next, float* slots, int thread) const {
  if (is_rotated(next.packing)) {
    float* rotated = row_of(buffers_.per_thread, thread);
    kernels.rotate(values, next.inputs, rotated);
    values = rotated;
  }
  kernels.to_operand(values, next.inputs, next.operand(), slots);
}

float* Step::padded_copy(const float* values, int count, int thread) const {
  float* copy = row_of(buffers_.per_thread, thread);
  std::copy_n(values, count, copy);
  zero_padding(copy, count);
  return copy;
}

void Step::rms_norm_in_place(const Norm& norm, float* values, int thread) const {
  float* copy = padded_copy(values, norm.size, thread);
  kernels.rms_norm(copy, norm.norm_weight, norm.size, norm.epsilon, copy);
  std::copy_n(copy, norm.size, values);
}

void Step::to_operand(const float* values, const Matrix& next, float* slots, int thread) const {
  write_operand(padded_copy(values, next.inputs, thread), next, slots, thread);
}

void Step::linear_into(const Matrix& matrix, Rows out) {
  linear(matrix,
         [&](Strip strip) { std::copy_n(strip.values, strip.columns, strip.place_in(out)); });
}

void Step::add_to_residual(Rows in, const Matrix& matrix, float multiplier) {
  take_input(in, matrix);
  linear(matrix, [&](Strip strip) {
    kernels.add_multiple(strip.values, multiplier, strip.columns,
                         strip.place_in(buffers_.residual));
  });
}

void Step::keep_only_logit_rows(Rows buffer) {
  int kept = 0;
  for (int row = 0; row < rows(); row++) {
    if (!tokens_[row].wants_logits) continue;
    if (kept < row) {
      for (const Rows moved :
           {buffers_.residual, buffers_.rope_table, buffers_.layer_inputs, buffer}) {
        std::copy_n(row_of(moved, row), moved.stride, row_of(moved, kept));
      }
    }
    kept++;
  }
  std::erase_if(tokens_, [](const BatchRow& token) { return !token.wants_logits; });
}

std::vector<RowRange> Step::ranges(int longest) const {
  std::vector<RowRange> ranges;
  for (int row = 0; row < rows(); row++) {
    const bool same_sequence = row > 0 && tokens_[row].pages == tokens_[row - 1].pages;
    if (same_sequence && ranges.back().count < longest) {
      ranges.back().count++;
    } else {
      ranges.push_back({row, 1});
    }
  }
  return ranges;
}

}  // namespace partywall
