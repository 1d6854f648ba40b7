#include "layers/kv_cache.hpp"

namespace partywall {

KvCache::KvCache(HeadShape shape, std::vector<StatePlace> places)
    : shape_(shape), places_(std::move(places)), group_(shape.heads / std::max(1, kv_heads())) {
  require(group_ > 0 && group_ * kv_heads() == shape.heads && shape.window > 0,
          "an attention layer's projections do not fit its heads");
  require(!shape.in_integers || (shape.key_size <= kBlock && shape.key_size == shape.value_size),
          "a head is too wide for a cache in integers");
}

KvCache::Buffers KvCache::take_buffers(Arena& arena, int rows, int threads) const {
  const int range_queries = std::min(rows, rows_per_range()) * group_;
  const int for_range =
      range_queries * (kAttentionRowScratch + kLanes + 2 * padded(shape_.value_size));
  return {arena.take(rows * shape_.heads, shape_.key_size),
          arena.take(rows, shape_.heads * shape_.value_size),
          arena.take(threads, std::max(for_range, 3 * padded(shape_.key_size)))};
}

float* KvCache::query(const Step& step, const Buffers& buffers, int row, int head) const {
  return row_of(buffers.queries, (head / group_ * step.rows() + row) * group_ + head % group_);
}

void KvCache::finish_query(const Step& step, float* query) const {
  zero_padding(query, shape_.key_size);
  if (!shape_.in_integers) step.kernels.shorten(query, shape_.key_size);
}

IntegerToken KvCache::integer_token(const BatchRow& token, const StatePlace& place) const {
  return {nullptr,         nullptr,
          shape_.key_size, shape_.value_size,
          token.position,  place.in_page(token, token.position),
          nullptr};
}

void KvCache::append(const Step& step, int row, int kv_head, float* key, const float* value) const {
  const BatchRow& token = step.token(row);
  const int key_size = padded(shape_.key_size);
  zero_padding(key, shape_.key_size);
  if (shape_.in_integers) {
    std::copy_n(value, shape_.value_size, key + key_size);
    zero_padding(key + key_size, shape_.value_size);
    IntegerToken appended = integer_token(token, places_[kv_head]);
    appended.key = key;
    appended.value = key + key_size;
    appended.scratch = key + 2 * key_size;
    return step.kernels.append_integers(appended);
  }
  const int slot = token.position % kLanes;
  uint16_t* keys = places_[kv_head].in_page(token, token.position);
  uint16_t* values = keys + kLanes * key_size;

  // A key is a column of its page, so it is narrowed in scratch first.
  auto* narrowed = reinterpret_cast<uint16_t*>(key + key_size);
  step.kernels.to_f16(key, key_size, narrowed);
  for (int i = 0; i < key_size; i++) keys[i * kLanes + slot] = narrowed[i];

  float* padded_value = key;
  std::copy_n(value, shape_.value_size, padded_value);
  zero_padding(padded_value, shape_.value_size);
  step.kernels.to_f16(padded_value, shape_.value_size, values + slot * padded(shape_.value_size));
}

void KvCache::wipe(const Kernels& kernels, const BatchRow& token) const {
  const int key_size = padded(shape_.key_size);
  const int value_size = padded(shape_.value_size);
  const int slot = token.position % kLanes;
  for (const StatePlace& place : places_) {
    if (shape_.in_integers) {
      kernels.wipe_integers(integer_token(token, place));
      continue;
    }
    uint16_t* keys = place.in_page(token, token.position);
    for (int i = 0; i < key_size; i++) keys[i * kLanes + slot] = 0;
    std::fill_n(keys + kLanes * key_size + slot * value_size, value_size, 0);
  }
}

// With few heads and few rows, the longest ranges would leave threads idle. Shorter ones read the
// pages more often, so this weighs the two.
int KvCache::balanced_range(int rows, int threads) const {
  constexpr int kReadCost = 4;  // in queries
  const auto duration = [&](int length) {
    const int turns = blocks_of(blocks_of(rows, length) * kv_heads(), threads);
    return turns * (length * group_ + kReadCost);
  };
  int best = std::clamp(rows, 1, rows_per_range());
  for (int length = best - 1; length > 0; length--) {
    if (duration(length) < duration(best)) best = length;
  }
  return best;
}

void KvCache::attend(Step& step, const Buffers& buffers, bool only_for_logits) const {
  std::vector<RowRange> ranges = step.ranges(balanced_range(step.rows(), step.threads.size()));
  // The rows that give logits are the last of their sequence.
  std::erase_if(ranges, [&](RowRange range) {
    return only_for_logits && !step.token(range.first + range.count - 1).wants_logits;
  });
  // Longest first, so that the threads finish together.
  std::ranges::sort(ranges, std::greater(), [&](RowRange range) {
    const int seen = std::min(shape_.window, step.token(range.first).position + range.count);
    return int64_t(range.count) * seen;
  });
  step.threads.run(int(ranges.size()) * kv_heads(), [&](int task, int thread) {
    attend_range(step, buffers, ranges[task / kv_heads()], task % kv_heads(),
                 row_of(buffers.per_thread, thread));
  });
}

void KvCache::attend_range(const Step& step, const Buffers& buffers, RowRange range, int kv_head,
                           float* scratch) const {
  const BatchRow& first = step.token(range.first);
  const int size = shape_.value_size;
  const Rows out{scratch, size_t(padded(size))};  // [row][group][padded value_size]
  const auto attend = shape_.in_integers ? step.kernels.attend_in_integers : step.kernels.attend;
  attend({.queries = {query(step, buffers, range.first, kv_head * group_), buffers.queries.stride},
          .tokens = range.count,
          .group = group_,
          .key_size = shape_.key_size,
          .value_size = size,
          .window = shape_.window,
          .first_position = first.position,
          .pages = (*first.pages)[places_[kv_head].part].data(),
          .offset = places_[kv_head].offset,
          .out = out,
          .scratch = row_of(out, range.count * group_)});
  for (int r = 0; r < range.count * group_; r++) {
    float* attended = row_of(buffers.attended, range.first + r / group_);
    std::copy_n(row_of(out, r), size, attended + (kv_head * group_ + r % group_) * size);
  }
}

}  // namespace partywall
