// One layer's keys and values in a sequence's pages: appending to them, and attending over them.
#pragma once

#include "layers/layer.hpp"

namespace partywall {

struct HeadShape {
  int heads;  // of queries
  int key_size;
  int value_size;
  int window = kNoWindow;
  bool in_integers = false;  // 16-bit keys and 8-bit values, each with a scale, in place of f16

  // One key-value head's block of a page: its keys, and then its values.
  size_t f16_per_block() const {
    return kLanes *
           (padded(key_size) + (in_integers ? padded(value_size) / 2 + 4 : padded(value_size)));
  }
};

class KvCache {
 public:
  struct Buffers {
    Rows queries;     // [kv head][row][group], each [padded key_size]
    Rows attended;    // [row][query head][value_size]
    Rows per_thread;  // [thread], for one head or one range
  };

  // There is a place for each key-value head.
  KvCache(HeadShape shape, std::vector<StatePlace> places);

  int kv_heads() const { return int(places_.size()); }
  Buffers take_buffers(Arena& arena, int rows, int threads) const;

  // These run in a task. The caller writes each query, scaled, and then finishes it.
  float* query(const Step& step, const Buffers& buffers, int row, int head) const;
  void finish_query(const Step& step, float* query) const;
  // A thread writes a key here, and then appends it.
  float* key(const Buffers& buffers, int thread) const {
    return row_of(buffers.per_thread, thread);
  }
  void append(const Step& step, int row, int kv_head, float* key, const float* value) const;

  void wipe(const Kernels& kernels, const BatchRow& token) const;

  // Fills `attended`, for all rows, or only for those that give logits.
  void attend(Step& step, const Buffers& buffers, bool only_for_logits) const;

 private:
  IntegerToken integer_token(const BatchRow& token, const StatePlace& place) const;
  int rows_per_range() const { return std::clamp(kTaskRows / group_, 1, shape_.window); }
  int balanced_range(int rows, int threads) const;
  void attend_range(const Step& step, const Buffers& buffers, RowRange range, int kv_head,
                    float* scratch) const;

  const HeadShape shape_;
  const std::vector<StatePlace> places_;
  const int group_;  // query heads for each key-value head
};

}  // namespace partywall
