// Causal grouped-query attention with RoPE. Its state is each token's keys and values, which it
// appends to the sequence's pages before it attends to them.
#include <cmath>

#include "layers/layer.hpp"

namespace partywall {
namespace {

std::optional<Norm> add_optional(const std::optional<NormSpec>& spec, Weights& weights) {
  return spec ? std::optional(weights.add_norm(*spec)) : std::nullopt;
}

class PagedAttention final : public Layer {
 public:
  PagedAttention(const AttentionSpec& spec, LayerResources& resources)
      : head_size_(spec.head_size),
        heads_(spec.q_proj.outputs / head_size_),
        kv_heads_(spec.k_proj.outputs / head_size_),
        group_(heads_ / kv_heads_),
        norm_(resources.weights.add_norm(spec.norm)),
        q_norm_(add_optional(spec.q_norm, resources.weights)),
        k_norm_(add_optional(spec.k_norm, resources.weights)),
        qkv_(resources.weights.add_stacked({spec.q_proj, spec.k_proj, spec.v_proj})),
        out_(resources.weights.add_stacked({spec.o_proj})),
        first_rope_pair_(resources.claim_rope(spec.rope_frequencies)),
        state_offset_(resources.claim_state(kv_heads_ * f16_per_head())) {}

  size_t scratch_size(int rows, int threads) const override {
    Arena arena(nullptr);
    take_buffers(arena, rows, threads);
    return arena.used();
  }

  void run(Step& step, Arena arena, bool is_last_with_state) const override {
    const Buffers buffers = take_buffers(arena, step.rows(), step.threads.size());
    step.rms_norm(norm_);
    step.linear_into(qkv_, buffers.projected);
    step.for_each_row([&](int row, int thread) {
      float* scratch = row_of(buffers.per_thread, thread);
      prepare_queries(step, buffers, row, scratch);
      append_to_pages(step, buffers, row, scratch);
    });
    const std::vector<RowRange> ranges = ranges_to_attend(step, is_last_with_state);
    step.threads.run(int(ranges.size()) * kv_heads_, [&](int task, int thread) {
      attend(step, buffers, ranges[task / kv_heads_], task % kv_heads_,
             row_of(buffers.per_thread, thread));
    });
    if (is_last_with_state) step.keep_only_logit_rows(buffers.attended);
    step.add_to_residual(buffers.attended, out_);
  }

 private:
  struct Buffers {
    Rows projected;   // [row][head][head_size]: query heads, then key heads, then value heads
    Rows attended;    // [row][query head][head_size]
    Rows queries;     // [kv head][row][group], each [padded head_size]
    Rows per_thread;  // [thread], for one head or one range
  };

  Buffers take_buffers(Arena& arena, int rows, int threads) const {
    const int range_queries = std::min(rows, rows_per_range()) * group_;
    return {arena.take(rows, qkv_.outputs), arena.take(rows, out_.inputs),
            arena.take(rows * heads_, head_size_),
            arena.take(threads, range_queries * (kAttentionRowScratch + 2 * padded(head_size_)))};
  }

  int rows_per_range() const { return std::max(1, kTaskRows / group_); }

  // One key-value head's part of a page: its keys, and then its values.
  size_t f16_per_head() const { return size_t(2) * kLanes * padded(head_size_); }
  size_t page_offset(int kv_head) const { return state_offset_ + kv_head * f16_per_head(); }

  float* projected_head(const Buffers& buffers, int row, int head) const {
    return row_of(buffers.projected, row) + head * head_size_;
  }

  float* queries_of(const Step& step, const Buffers& buffers, int kv_head, int row) const {
    return row_of(buffers.queries, (kv_head * step.rows() + row) * group_);
  }

  void pad_head(float* head) const {
    std::fill(head + head_size_, head + padded(head_size_), 0.0f);
  }

  void rms_norm_head(const Step& step, const Norm& norm, float* head, float* scratch) const {
    std::copy_n(head, head_size_, scratch);
    pad_head(scratch);
    step.kernels.rms_norm(scratch, norm.norm_weight, head_size_, norm.epsilon, scratch);
    std::copy_n(scratch, head_size_, head);
  }

  void apply_rope(const Step& step, int row, const float* in, float scale,
                  float* __restrict out) const {
    const int half = head_size_ / 2;
    const float* cosines = step.cosines(row) + first_rope_pair_;
    const float* sines = step.sines(row) + first_rope_pair_;
    for (int i = 0; i < half; i++) {
      out[i] = (in[i] * cosines[i] - in[half + i] * sines[i]) * scale;
      out[half + i] = (in[half + i] * cosines[i] + in[i] * sines[i]) * scale;
    }
    pad_head(out);
  }

  void prepare_queries(const Step& step, const Buffers& buffers, int row, float* scratch) const {
    const float scale = 1.0f / std::sqrt(float(head_size_));
    for (int head = 0; head < heads_; head++) {
      float* projected = projected_head(buffers, row, head);
      if (q_norm_) rms_norm_head(step, *q_norm_, projected, scratch);
      float* query =
          queries_of(step, buffers, head / group_, row) + head % group_ * buffers.queries.stride;
      apply_rope(step, row, projected, scale, query);
      step.kernels.shorten(query, head_size_);
    }
  }

  void append_to_pages(const Step& step, const Buffers& buffers, int row, float* scratch) const {
    const BatchRow& token = step.token(row);
    const int size = padded(head_size_);
    const int slot = token.position % kLanes;
    for (int kv_head = 0; kv_head < kv_heads_; kv_head++) {
      uint16_t* keys = token.pages[token.position / kLanes] + page_offset(kv_head);
      uint16_t* value = keys + (kLanes + slot) * size;
      float* key = projected_head(buffers, row, heads_ + kv_head);
      if (k_norm_) rms_norm_head(step, *k_norm_, key, scratch);
      apply_rope(step, row, key, 1.0f, scratch);
      // A key is a column of its page, so it passes through the value's row on the way.
      step.kernels.to_f16(scratch, size, value);
      for (int i = 0; i < size; i++) keys[i * kLanes + slot] = value[i];
      std::copy_n(projected_head(buffers, row, heads_ + kv_heads_ + kv_head), head_size_, scratch);
      step.kernels.to_f16(scratch, size, value);
    }
  }

  std::vector<RowRange> ranges_to_attend(const Step& step, bool only_for_logits) const {
    std::vector<RowRange> ranges;
    for (int row = 0; row < step.rows(); row++) {
      const bool same_sequence = row > 0 && step.token(row).pages == step.token(row - 1).pages;
      if (same_sequence && ranges.back().count < rows_per_range()) {
        ranges.back().count++;
      } else {
        ranges.push_back({row, 1});
      }
    }
    // The rows that give logits are the last of their sequence.
    std::erase_if(ranges, [&](RowRange range) {
      return only_for_logits && !step.token(range.first + range.count - 1).wants_logits;
    });
    // Longest first, so that the threads finish together.
    std::ranges::sort(ranges, std::greater(), [&](RowRange range) {
      return int64_t(range.count) * (step.token(range.first).position + range.count);
    });
    return ranges;
  }

  void attend(const Step& step, const Buffers& buffers, RowRange range, int kv_head,
              float* scratch) const {
    const BatchRow& first = step.token(range.first);
    const Rows out{scratch, size_t(padded(head_size_))};  // [row][group][padded head_size]
    step.kernels.attend(
        {.queries = {queries_of(step, buffers, kv_head, range.first), buffers.queries.stride},
         .tokens = range.count,
         .group = group_,
         .head_size = head_size_,
         .first_position = first.position,
         .pages = first.pages,
         .offset = page_offset(kv_head),
         .out = out,
         .scratch = row_of(out, range.count * group_)});
    for (int r = 0; r < range.count * group_; r++) {
      float* attended = row_of(buffers.attended, range.first + r / group_);
      std::copy_n(row_of(out, r), head_size_,
                  attended + (kv_head * group_ + r % group_) * head_size_);
    }
  }

  const int head_size_;
  const int heads_;
  const int kv_heads_;
  const int group_;  // query heads for each key-value head
  const Norm norm_;
  const std::optional<Norm> q_norm_;
  const std::optional<Norm> k_norm_;
  const Matrix& qkv_;
  const Matrix& out_;
  const size_t first_rope_pair_;
  const size_t state_offset_;
};

}  // namespace

std::unique_ptr<Layer> make_layer(const AttentionSpec& spec, LayerResources& resources) {
  for (const int size : {spec.norm.size, spec.q_proj.inputs, spec.o_proj.outputs}) {
    require(size == resources.hidden, "an attention layer does not fit the hidden size");
  }
  const int head = spec.head_size;
  const int keys = spec.k_proj.outputs;
  require(head > 0 && spec.rope_frequencies.size() * 2 == size_t(head), "RoPE does not fit a head");
  require(keys > 0 && keys % head == 0 && spec.q_proj.outputs % keys == 0 &&
              spec.v_proj.outputs == keys && spec.o_proj.inputs == spec.q_proj.outputs,
          "an attention layer's projections do not fit its heads");
  for (const auto& norm : {spec.q_norm, spec.k_norm}) {
    require(!norm || norm->size == head, "a norm does not fit a head");
  }
  return std::make_unique<PagedAttention>(spec, resources);
}

}  // namespace partywall
