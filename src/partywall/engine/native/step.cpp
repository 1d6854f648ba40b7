#include "step.hpp"

#include <algorithm>

#include "functions.hpp"

namespace partywall {
namespace {

// A task's share of a product. These sizes affect only speed.
constexpr int kTaskRows = 48;
constexpr int kTaskPanels = 4;
constexpr int kTaskColumns = kTaskPanels * kLanes;
constexpr int kElementwiseRows = 8;

float* row_of(Rows rows, int row) { return rows.data + size_t(row) * rows.stride; }
int attention_tokens(const Shape& shape) { return std::max(1, kTaskRows / shape.group()); }

// The layout of scratch memory. With a null base it only measures.
struct Scratch {
  Scratch(const Shape& s, int threads, int rows, float* base) : base_(base) {
    const int head = padded(s.head_size);
    const int attention_rows = std::min(rows, attention_tokens(s)) * s.group();
    residual = take(rows, s.hidden);
    operands = take(rows, slots_for(std::max({s.hidden, s.heads * s.head_size, s.intermediate})));
    projected = take(rows, (s.heads + 2 * s.kv_heads) * s.head_size);
    attended = take(rows, s.heads * s.head_size);
    gated = take(rows, s.intermediate);
    rotations = take(rows, s.head_size);
    queries = take(rows * s.heads, head);
    per_thread = take(threads, std::max({s.hidden, std::min(rows, kTaskRows) * kTaskColumns,
                                         attention_rows * (kAttentionRowScratch + 2 * head)}));
  }

  Rows residual, projected, attended, gated;  // [row]
  Rows operands;    // [row], the input of the next product, in fixed point
  Rows rotations;   // [row], cosines then sines
  Rows queries;     // [kv head][row][group]
  Rows per_thread;  // [thread]
  size_t size = 0;

 private:
  Rows take(int rows, int columns) {
    // An odd number of cache lines keeps neighbouring rows out of each other's cache sets.
    const Rows taken{base_ ? base_ + size : nullptr, size_t(padded(columns) | kLanes)};
    size += rows * taken.stride;
    return taken;
  }
  float* base_;
};

// Some finished columns of one row of a product.
struct Strip {
  const float* values;
  int row, column, columns;
};

struct Token {
  int32_t id;
  int position;
  uint16_t* const* pages;
};

struct TokenRun {
  int first_row, count;
};

class Step {
 public:
  Step(const Model& model, Workers& workers, const std::vector<Segment>& segments,
       const std::vector<PageAddresses>& pages, int rows, float* scratch)
      : model_(model),
        shape_(model.shape),
        kernels_(model.kernels),
        workers_(workers),
        rows_(rows),
        scratch_(shape_, workers.size(), rows, scratch) {
    const int run_length = attention_tokens(shape_);
    for (size_t s = 0; s < segments.size(); s++) {
      const Segment& segment = segments[s];
      const int count = int(segment.tokens.size());
      for (int i = 0; i < count; i++) {
        const int row = int(tokens_.size());
        if (i % run_length == 0) runs_.push_back({row, std::min(run_length, count - i)});
        if (i >= count - segment.logit_rows) logit_rows_.push_back(row);
        tokens_.push_back({segment.tokens[i], segment.start + i, pages[s].data()});
      }
    }
    // Longest first, so that the threads finish together.
    std::sort(runs_.begin(), runs_.end(),
              [&](TokenRun a, TokenRun b) { return cost(a) > cost(b); });
  }

  void run(float* logits) {
    for_rows(rows_, [&](int row, int) { embed(row); });
    for (int index = 0; index < shape_.layers; index++) {
      const Layer& layer = model_.layers[index];
      prepare_attention(layer, index);
      if (index + 1 < shape_.layers) {
        attend_all(index);
      } else {
        attend_only_for_logits(index);
      }
      add_to_residual(scratch_.attended, layer.attention_out);
      feed_forward(layer);
    }
    normalize(model_.final_gain);
    project_into(rows_, model_.output, {logits, size_t(shape_.vocabulary)});
  }

 private:
  int64_t cost(TokenRun run) const {
    return int64_t(run.count) * (tokens_[run.first_row].position + run.count);
  }

  template <class Work>
  void for_rows(int rows, const Work& work) {
    workers_.run(blocks_of(rows, kElementwiseRows), [&](int task, int thread) {
      const int end = std::min(rows, (task + 1) * kElementwiseRows);
      for (int row = task * kElementwiseRows; row < end; row++) work(row, thread);
    });
  }

  // Calls finish(Strip) on each part of the result while it is still in the nearest cache.
  template <class Finish>
  void project(int rows, const Matrix& matrix, const Finish& finish) {
    const int row_blocks = blocks_of(rows, kTaskRows);
    const int column_blocks = blocks_of(matrix.panel_count(), kTaskPanels);
    workers_.run(row_blocks * column_blocks, [&](int task, int thread) {
      const int first_row = task % row_blocks * kTaskRows;
      const int height = std::min(kTaskRows, rows - first_row);
      const int column = task / row_blocks * kTaskColumns;
      const int columns = std::min(kTaskColumns, matrix.outputs - column);
      const Rows out{row_of(scratch_.per_thread, thread), kTaskColumns};
      kernels_.project({row_of(scratch_.operands, first_row), scratch_.operands.stride}, height,
                       matrix.panels(column / kLanes, blocks_of(columns, kLanes)), out);
      for (int r = 0; r < height; r++)
        finish(Strip{row_of(out, r), first_row + r, column, columns});
    });
  }

  void project_into(int rows, const Matrix& matrix, Rows out) {
    project(rows, matrix, [&](Strip strip) {
      std::copy_n(strip.values, strip.columns, row_of(out, strip.row) + strip.column);
    });
  }

  void add_to_residual(Rows in, const Matrix& matrix) {
    for_rows(rows_, [&](int row, int) {
      float* values = row_of(in, row);
      std::fill(values + matrix.inputs, values + padded(matrix.inputs), 0.0f);
      kernels_.to_fixed_point(values, matrix.inputs, Operand::activation,
                              row_of(scratch_.operands, row));
    });
    project(rows_, matrix, [&](Strip strip) {
      float* residual = row_of(scratch_.residual, strip.row) + strip.column;
      for (int i = 0; i < strip.columns; i++) residual[i] += strip.values[i];
    });
  }

  void normalize(const std::vector<float>& gain) {
    for_rows(rows_, [&](int row, int thread) {
      float* normalized = row_of(scratch_.per_thread, thread);
      kernels_.normalize(row_of(scratch_.residual, row), gain.data(), shape_.hidden, shape_.epsilon,
                         normalized);
      kernels_.to_fixed_point(normalized, shape_.hidden, Operand::activation,
                              row_of(scratch_.operands, row));
    });
  }

  void embed(int row) {
    model_.embedding.get_row(tokens_[row].id, row_of(scratch_.residual, row));
    float* rotations = row_of(scratch_.rotations, row);
    const int half = shape_.head_size / 2;
    for (int i = 0; i < half; i++) {
      const Rotation rotation = rotation_by(tokens_[row].position * shape_.turns[i]);
      rotations[i] = rotation.cosine;
      rotations[half + i] = rotation.sine;
    }
  }

  void prepare_attention(const Layer& layer, int index) {
    normalize(layer.attention_gain);
    project_into(rows_, layer.query_key_value, scratch_.projected);
    for_rows(rows_, [&](int row, int thread) {
      adjust_heads(row, layer, row_of(scratch_.per_thread, thread));
      prepare_queries(row);
      append_to_cache(row, index, row_of(scratch_.per_thread, thread));
    });
  }

  void attend_all(int index) {
    workers_.run(int(runs_.size()) * shape_.kv_heads, [&](int task, int thread) {
      attend(runs_[task / shape_.kv_heads], index, task % shape_.kv_heads,
             row_of(scratch_.per_thread, thread));
    });
  }

  // Once the last layer has its keys and values, a row that gives no logits has no further use.
  void attend_only_for_logits(int index) {
    std::erase_if(runs_, [&](TokenRun run) {
      return !std::binary_search(logit_rows_.begin(), logit_rows_.end(),
                                 run.first_row + run.count - 1);
    });
    attend_all(index);
    rows_ = int(logit_rows_.size());
    for (int row = 0; row < rows_; row++) {
      if (logit_rows_[row] == row) continue;
      for (const Rows rows : {scratch_.residual, scratch_.attended}) {
        std::copy_n(row_of(rows, logit_rows_[row]), rows.stride, row_of(rows, row));
      }
    }
  }

  void feed_forward(const Layer& layer) {
    normalize(layer.mlp_gain);
    project(rows_, layer.gate_up, [&](Strip strip) {
      kernels_.gate(strip.values, strip.columns / 2,
                    row_of(scratch_.gated, strip.row) + strip.column / 2);
    });
    add_to_residual(scratch_.gated, layer.down);
  }

  // Heads are numbered through the queries, then the keys, then the values.
  float* projected_head(int row, int head) const {
    return row_of(scratch_.projected, row) + head * shape_.head_size;
  }

  float* queries_of(int kv_head, int row) const {
    return row_of(scratch_.queries, (kv_head * rows_ + row) * shape_.group());
  }

  size_t page_offset(int layer, int kv_head) const {
    return (size_t(layer) * shape_.kv_heads + kv_head) * shape_.halves_per_head();
  }

  void pad_head(float* head) const {
    std::fill(head + shape_.head_size, head + padded(shape_.head_size), 0.0f);
  }

  void rotate(int row, int head, float scale, float* __restrict out) const {
    const int half = shape_.head_size / 2;
    const float *in = projected_head(row, head), *cosines = row_of(scratch_.rotations, row);
    const float* sines = cosines + half;
    for (int i = 0; i < half; i++) {
      out[i] = (in[i] * cosines[i] - in[half + i] * sines[i]) * scale;
      out[half + i] = (in[half + i] * cosines[i] + in[i] * sines[i]) * scale;
    }
    pad_head(out);
  }

  void adjust_heads(int row, const Layer& layer, float* scratch) const {
    if (shape_.biased) {
      float* projected = projected_head(row, 0);
      for (size_t i = 0; i < layer.bias.size(); i++) projected[i] += layer.bias[i];
    }
    for (int head = 0; shape_.normed_heads && head < shape_.heads + shape_.kv_heads; head++) {
      const std::vector<float>& gain = head < shape_.heads ? layer.query_gain : layer.key_gain;
      std::copy_n(projected_head(row, head), shape_.head_size, scratch);
      pad_head(scratch);
      kernels_.normalize(scratch, gain.data(), shape_.head_size, shape_.epsilon, scratch);
      std::copy_n(scratch, shape_.head_size, projected_head(row, head));
    }
  }

  void prepare_queries(int row) const {
    const float scale = 1.0f / std::sqrt(float(shape_.head_size));
    const int group = shape_.group();
    for (int head = 0; head < shape_.heads; head++) {
      float* query = queries_of(head / group, row) + head % group * scratch_.queries.stride;
      rotate(row, head, scale, query);
      kernels_.shorten(query, shape_.head_size);
    }
  }

  void append_to_cache(int row, int layer, float* head) const {
    const Token& token = tokens_[row];
    const int size = padded(shape_.head_size), slot = token.position % kLanes;
    for (int kv_head = 0; kv_head < shape_.kv_heads; kv_head++) {
      uint16_t* keys = token.pages[token.position / kLanes] + page_offset(layer, kv_head);
      uint16_t* value = keys + (kLanes + slot) * size;
      // A key is a column of its page, so it passes through the value's row on the way.
      rotate(row, shape_.heads + kv_head, 1.0f, head);
      kernels_.to_halves(head, size, value);
      for (int i = 0; i < size; i++) keys[i * kLanes + slot] = value[i];
      std::copy_n(projected_head(row, shape_.heads + shape_.kv_heads + kv_head), shape_.head_size,
                  head);
      kernels_.to_halves(head, size, value);
    }
  }

  void attend(TokenRun run, int layer, int kv_head, float* scratch) const {
    const Token& first = tokens_[run.first_row];
    const int group = shape_.group(), size = shape_.head_size;
    const Rows out{scratch, size_t(padded(size))};
    kernels_.attend({.queries = {queries_of(kv_head, run.first_row), scratch_.queries.stride},
                     .tokens = run.count,
                     .group = group,
                     .head_size = size,
                     .first_position = first.position,
                     .pages = first.pages,
                     .offset = page_offset(layer, kv_head),
                     .out = out,
                     .scratch = row_of(out, run.count * group)});
    for (int r = 0; r < run.count * group; r++) {
      float* attended = row_of(scratch_.attended, run.first_row + r / group);
      std::copy_n(row_of(out, r), size, attended + (kv_head * group + r % group) * size);
    }
  }

  const Model& model_;
  const Shape& shape_;
  const Kernels& kernels_;
  Workers& workers_;
  int rows_;
  const Scratch scratch_;
  std::vector<Token> tokens_;
  std::vector<TokenRun> runs_;
  std::vector<int> logit_rows_;
};

}  // namespace

size_t scratch_size(const Model& model, const Workers& workers, int rows) {
  return Scratch(model.shape, workers.size(), rows, nullptr).size;
}

void run_step(const Model& model, Workers& workers, const PageTable& table,
              const std::vector<Segment>& segments, std::span<float> scratch,
              std::span<float> logits) {
  int rows = 0;
  size_t logit_rows = 0;
  for (const Segment& segment : segments) {
    for (const int32_t token : segment.tokens) {
      if (token < 0 || token >= model.shape.vocabulary) {
        throw std::invalid_argument("a token id is outside the vocabulary");
      }
    }
    if (size_t(segment.logit_rows) > segment.tokens.size()) {
      throw std::invalid_argument("a segment wants more logits than it has tokens");
    }
    rows += int(segment.tokens.size());
    logit_rows += segment.logit_rows;
  }
  if (table.halves_per_page != model.shape.halves_per_page() ||
      scratch.size() < scratch_size(model, workers, rows) ||
      logits.size() != logit_rows * model.shape.vocabulary) {
    throw std::invalid_argument("a buffer has the wrong size");
  }
  const std::vector<PageAddresses> pages = open_pages(table, segments);
  const DefaultFloatMode mode;
  Step(model, workers, segments, pages, rows, scratch.data()).run(logits.data());
  mark_written(table, segments);
}

}  // namespace partywall
