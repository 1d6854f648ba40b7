#include "encoder/encoder_block.hpp"

#include <cmath>

namespace partywall {
namespace {

// Each task fills its own pages, so it takes enough queries to repay that. Affects only speed.
constexpr int kTaskQueries = 512;

int checked_head_size(const EncoderBlockSpec& spec, int hidden) {
  for (const int size :
       {spec.q_proj.inputs, spec.q_proj.outputs, spec.k_proj.outputs, spec.v_proj.outputs,
        spec.o_proj.inputs, spec.o_proj.outputs, spec.attention_norm.size, spec.up_proj.inputs,
        spec.down_proj.outputs, spec.mlp_norm.size}) {
    require(size == hidden, "a block does not fit the hidden size");
  }
  require(spec.down_proj.inputs == spec.up_proj.outputs, "an MLP's projections do not fit");
  require(spec.head_size > 0 && hidden % spec.head_size == 0, "heads do not fit the hidden size");
  return spec.head_size;
}

}  // namespace

EncoderBlock::EncoderBlock(const EncoderBlockSpec& spec, int hidden, Weights& weights)
    : head_size_(checked_head_size(spec, hidden)),
      heads_(hidden / head_size_),
      qkv_(weights.add_stacked({spec.q_proj, spec.k_proj, spec.v_proj})),
      out_(weights.add_stacked({spec.o_proj})),
      attention_norm_(weights.add_layer_norm(spec.attention_norm)),
      up_(weights.add_stacked({spec.up_proj})),
      down_(weights.add_stacked({spec.down_proj})),
      mlp_norm_(weights.add_layer_norm(spec.mlp_norm)) {}

EncoderBlock::Buffers EncoderBlock::take_buffers(Arena& arena, int rows, int threads) const {
  const int queries = std::min(rows, kTaskRows);
  return {arena.take(rows, std::max(qkv_.outputs, up_.outputs)), arena.take(rows, out_.inputs),
          arena.take(threads, padded(rows) * padded(head_size_)),
          arena.take(threads, queries * (kAttentionRowScratch + 3 * padded(head_size_)))};
}

size_t EncoderBlock::scratch_size(int rows, int threads) const {
  Arena arena(nullptr);
  take_buffers(arena, rows, threads);
  return arena.used();
}

void EncoderBlock::run(Step& step, Arena arena, std::span<const RowRange> inputs,
                       bool only_first_rows) const {
  const Buffers buffers = take_buffers(arena, step.rows(), step.threads.size());
  step.linear_into(qkv_, buffers.projected);
  attend(step, buffers, inputs, only_first_rows);
  if (only_first_rows) step.keep_only_logit_rows(buffers.attended);
  step.add_to_residual(buffers.attended, out_);
  step.layer_norm(attention_norm_);

  step.linear(up_, [&](Strip strip) {
    step.kernels.gelu(strip.values, strip.columns,
                      row_of(buffers.projected, strip.row) + strip.column);
  });
  step.add_to_residual(buffers.projected, down_);
  step.layer_norm(mlp_norm_);
}

void EncoderBlock::attend(Step& step, const Buffers& buffers, std::span<const RowRange> inputs,
                          bool only_first_rows) const {
  std::vector<Queries> tasks;
  for (const RowRange input : inputs) {
    const int wanted = only_first_rows ? 1 : input.count;
    for (int done = 0; done < wanted; done += kTaskQueries) {
      tasks.push_back({{input.first + done, std::min(kTaskQueries, wanted - done)}, input});
    }
  }
  // Longest first, so that the threads finish together.
  std::ranges::sort(tasks, std::greater(), [](const Queries& task) { return task.rows.count; });

  const int page_count = blocks_of(step.rows(), kLanes);
  std::vector<uint16_t*> pages;  // [thread][page]
  for (int thread = 0; thread < step.threads.size(); thread++) {
    auto* first = reinterpret_cast<uint16_t*>(row_of(buffers.pages, thread));
    for (int page = 0; page < page_count; page++) pages.push_back(first + page * f16_per_page());
  }

  step.threads.run(int(tasks.size()) * heads_, [&](int task, int thread) {
    const Queries& queries = tasks[task / heads_];
    uint16_t* const* own_pages = &pages[thread * page_count];
    float* scratch = row_of(buffers.per_thread, thread);
    fill_pages(step.kernels, buffers, queries.input, task % heads_, own_pages, scratch);
    attend_head(step.kernels, buffers, queries, task % heads_, own_pages, scratch);
  });
}

// Heads are counted through the queries, the keys and then the values.
void EncoderBlock::copy_head(const Buffers& buffers, int row, int head, float scale,
                             float* __restrict out) const {
  const float* in = row_of(buffers.projected, row) + head * head_size_;
  for (int i = 0; i < head_size_; i++) out[i] = in[i] * scale;
  zero_padding(out, head_size_);
}

void EncoderBlock::fill_pages(const Kernels& kernels, const Buffers& buffers, RowRange input,
                              int head, uint16_t* const* pages, float* scratch) const {
  const int size = padded(head_size_);
  // The kernel multiplies by a whole page of keys, so the last must hold none of another input's.
  std::fill_n(pages[(input.count - 1) / kLanes], kLanes * size, 0);
  // A shift that all keys share cannot change the softmax. Some models' keys have a large one,
  // which would use up the digits of an f16.
  const float* first_key = row_of(buffers.projected, input.first) + (heads_ + head) * head_size_;
  for (int position = 0; position < input.count; position++) {
    const int slot = position % kLanes;
    uint16_t* keys = pages[position / kLanes];
    uint16_t* value = keys + (kLanes + slot) * size;
    copy_head(buffers, input.first + position, heads_ + head, 1.0f, scratch);
    for (int i = 0; i < head_size_; i++) scratch[i] -= first_key[i];
    // A key is a column of its page, so it passes through the value's row on the way.
    kernels.to_f16(scratch, size, value);
    for (int i = 0; i < size; i++) keys[i * kLanes + slot] = value[i];
    copy_head(buffers, input.first + position, 2 * heads_ + head, 1.0f, scratch);
    kernels.to_f16(scratch, size, value);
  }
}

void EncoderBlock::attend_head(const Kernels& kernels, const Buffers& buffers, Queries queries,
                               int head, uint16_t* const* pages, float* scratch) const {
  const int size = padded(head_size_);
  const float scale = 1.0f / std::sqrt(float(head_size_));
  const int end = queries.rows.first + queries.rows.count;
  for (int first = queries.rows.first; first < end; first += kTaskRows) {
    const int count = std::min(kTaskRows, end - first);
    const Rows scaled{scratch, size_t(size)};             // [count][padded head_size]
    const Rows out{row_of(scaled, count), size_t(size)};  // [count][padded head_size]
    for (int r = 0; r < count; r++) copy_head(buffers, first + r, head, scale, row_of(scaled, r));
    kernels.shorten(scaled.data, count * size);
    // To the causal kernel, they are all heads of the input's last token, which sees everything.
    kernels.attend({.queries = scaled,
                    .tokens = 1,
                    .group = count,
                    .key_size = head_size_,
                    .value_size = head_size_,
                    .window = kNoWindow,
                    .first_position = queries.input.count - 1,
                    .pages = pages,
                    .offset = 0,
                    .out = out,
                    .scratch = row_of(out, count)});
    for (int r = 0; r < count; r++) {
      std::copy_n(row_of(out, r), head_size_,
                  row_of(buffers.attended, first + r) + head * head_size_);
    }
  }
}

}  // namespace partywall
