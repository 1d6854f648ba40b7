// Causal attention in integers, over 16-bit keys and 8-bit values. The sums are exact, so a
// position that a row does not see needs only a weight of zero, whatever its page holds there.
//
// A head's block of a page is in slots of kLanes words. The keys come first, as a panel of 16-bit
// weights. Then come the values' scales, and for each four tokens, a word for each of a value's
// elements: its high bytes are the first two tokens', and its low bytes the others'.
#pragma once

#include "kernels/quantise.hpp"
#include "kernels/rotation.hpp"
#include "kernels/spans.hpp"
#include "kernels/tiles.hpp"

namespace partywall {
namespace {

// A slot is 2 * kLanes f16s.
constexpr size_t kSlot = 2 * kLanes;
constexpr size_t key_slots(int key_size) { return 1 + panels_for(key_size) * kLanes / 2; }

// The token's first byte of value, after which every fourth is its own. They are written a byte at
// a time, since another thread may be writing the rest of the word.
uint8_t* value_bytes(const IntegerToken& token) {
  const int lane = token.position % kLanes;
  const size_t size = panels_for(token.value_size) * kLanes;
  uint16_t* words = token.block + (key_slots(token.key_size) + 1) * kSlot + lane / 4 * 2 * size;
  return reinterpret_cast<uint8_t*>(words) + lane % 2 * 2 + (lane % 4 < 2);
}

void wipe_integers(const IntegerToken& token) {
  const int lane = token.position % kLanes;
  for (size_t slot = 0; slot <= key_slots(token.key_size); slot++) {
    store(token.block + slot * kSlot + 2 * lane, 0.0f);
  }
  uint8_t* bytes = value_bytes(token);
  for (int i = 0; i < panels_for(token.value_size) * kLanes; i++) bytes[4 * i] = 0;
}

void append_integers(const IntegerToken& token) {
  const int lane = token.position % kLanes;
  const size_t slots = key_slots(token.key_size);
  const int size = panels_for(token.value_size) * kLanes;
  uint16_t* values = token.block + slots * kSlot;
  uint8_t* bytes = value_bytes(token);
  to_fixed_point(token.key, token.key_size, Scaling::activation, token.scratch);
  for (size_t slot = 0; slot < slots; slot++) {
    store(token.block + slot * kSlot + 2 * lane, load<uint32_t>(token.scratch + slot));
  }
  rotate(token.value, size, token.scratch);
  const float largest = largest_magnitude(token.scratch, size);
  store(values + 2 * lane, largest * (1.0f / 127));
  for (int i = 0; i < size; i += kWidth) {
    store(token.scratch + i, load(token.scratch + i) * (127 / largest) + kRounder);
  }
#pragma GCC unroll 8
  for (int i = 0; i < size; i++) bytes[4 * i] = load<uint8_t>(token.scratch + i);
}

// 2^x for x <= 0, to one part in 10^4. Zero below -40.
PARTYWALL_INLINE Floats power_of_two(Floats x) {
  const Floats shifted = x + kRounder;
  const Floats r = x - (shifted - kRounder);
  const Floats fit = ((r * 0.0550089f + 0.242211f) * r + 0.693283f) * r + 1.0f;
  return select(x < -40.0f, Floats{}, fit * Floats((Words(shifted) + 127) << 23));
}

// Sits before a row's query. Scores and `max` leave out the query's scale.
struct RunningSoftmax {
  float max, sum;
  float kept;         // of the output so far, as this span joins it
  float weight_unit;  // of this span's integer weights
};

PARTYWALL_INLINE RunningSoftmax& softmax_of(Rows queries, int row) {
  return reinterpret_cast<RunningSoftmax*>(from_row(queries, row).data)[-1];
}

// Consecutive pages within one span.
struct PageRun {
  uint16_t* const* pages;
  int count;
  int count_with_later;  // and those after it that the task reads
  size_t keys, values;   // where they start in a page
  int value_size;        // padded
};

struct IntegerKeys {
  PageRun run_of;
  bool prefetches;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    const uint16_t *keys[PanelCount], *next[PanelCount];
    PARTYWALL_UNROLL
    for (int p = 0; p < PanelCount; p++) {
      keys[p] = run_of.pages[panel + p] + run_of.keys;
      next[p] = run_of.pages[smaller(panel + PanelCount + p, run_of.count_with_later - 1)];
    }
    const size_t end = (run_of.values - run_of.keys) / kSlot;
    // These pages' values and the next ones' keys. Pages lie far apart, so the hardware cannot
    // guess.
    const auto prefetch = [&](size_t slot) {
      PARTYWALL_UNROLL
      for (int p = 0; p < PanelCount; p++) {
        __builtin_prefetch(keys[p] + (end + (slot + 1) / 2) * kSlot);
        __builtin_prefetch(next[p] + run_of.keys + slot * kSlot);
      }
    };
    if (prefetches) prefetch(0);
    Tile<Words, RowCount, PanelCount> dots{};
    for (size_t slot = 1; slot < end; slot++) {
      if (prefetches) prefetch(slot);
      dots.update([&](int r) { return Words{} + load<uint32_t>(from_row(in, r).data + slot); },
                  [&](int p, int lane) { return load<Words>(keys[p] + slot * kSlot + 2 * lane); },
                  add_pairs);
    }
    dots.each(out, [&](Words dot, float* at, int, int p, int lane) {
      store(at, __builtin_convertvector(Ints(dot), Floats) * load(keys[p] + 2 * lane));
    });
  }
};

struct IntegerValues {
  PageRun run_of;
  Rows queries;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    Tile<Words, RowCount, PanelCount> dots{};
    const float* weights = in.data;
    for (int page = 0; page < run_of.count; page++) {
      const uint16_t* quads = run_of.pages[page] + run_of.values + (1 + panel) * kSlot;
      for (int quad = 0; quad < kLanes / 4; quad++, quads += 2 * run_of.value_size) {
        PARTYWALL_UNROLL
        for (int part = 0; part < 2; part++, weights++) {
          // The words are loaded again, since there is no register to keep them in.
          asm volatile("" ::: "memory");
          dots.update([&](int r) { return Words{} + load<uint32_t>(weights + r * in.stride); },
                      [&](int p, int lane) {
                        const Words bytes = load<Words>(quads + p * kSlot + 2 * lane);
                        return Words(Shorts(bytes << 8 * part) >> 8);
                      },
                      add_pairs);
        }
      }
    }
    dots.each(out, [&](Words dot, float* at, int r, int, int) {
      const RunningSoftmax& softmax = softmax_of(queries, r);
      const Floats term = __builtin_convertvector(Ints(dot), Floats) * softmax.weight_unit;
      store(at, load(at) * softmax.kept + term);
    });
  }
};

// Turns scores into 16-bit weights, each of which includes its value's scale. The row sees
// positions `begin` to `end` of the pages.
PARTYWALL_INLINE void weigh(const PageRun& run, int begin, int end, float query_scale,
                            RunningSoftmax& softmax, float* scores) {
  const int count = run.count * kLanes;
  const auto greater = [](Floats a, Floats b) { return select(a > b, a, b); };
  for (int i = 0; i < begin; i++) scores[i] = -kInfinity;
  for (int i = end; i < count; i++) scores[i] = -kInfinity;
  Floats most = splat(softmax.max);
  for (int i = 0; i < count; i += kWidth) most = greater(most, load(scores + i));
  most = folded(most, greater);

  const float to_bits = query_scale * 0x1.715476p0f;
  Floats heaviest = splat(0x1p-100f);
  const float sum = sum_of(count, [&](int i) {
    const Floats weight = power_of_two((load(scores + i) - most) * to_bits);
    const Floats scale = load(run.pages[i / kLanes] + run.values + i % kLanes * 2);
    const Floats scaled = select(weight > 0.0f, weight * scale, Floats{});
    heaviest = greater(heaviest, scaled);
    store(scores + i, scaled);
    return weight;
  });
  heaviest = folded(heaviest, greater);
  const Floats multiplier = 32767.0f / heaviest;
  for (int i = 0; i < count; i += kWidth) {
    const Words whole = Words(load(scores + i) * multiplier + kRounder);
    store(scores + i / 2, __builtin_convertvector(whole, F16s));
  }
  const float kept = power_of_two((softmax.max - most) * to_bits)[0];
  softmax = {most[0], softmax.sum * kept + sum, kept, heaviest[0] * (1.0f / 32767)};
}

void attend_integer_span(const AttentionTask& task, int start, Rows queries, Rows scores) {
  const SpanView span{task, start};
  const size_t values = task.offset + key_slots(task.key_size) * kSlot;
  const int panels = panels_for(task.value_size);
  const int pages_left = panels_for(task.first_position + task.tokens - start);
  // A few rows at a time, so that their scores stay in the nearest cache.
  for (int first = span.first_row(), rows; first <= span.last_row(); first += rows) {
    rows = smaller(kTileRows, span.last_row() + 1 - first);
    const int page = span.begin_of(first) / kLanes;
    const PageRun run{task.pages + start / kLanes + page,
                      panels_for(span.end_of(first + rows - 1)) - page,
                      pages_left - page,
                      task.offset,
                      values,
                      panels * kLanes};
    const Rows own = from_row(queries, first);
    multiply(own, rows, IntegerKeys{run, first == span.first_row()}, run.count, scores);
    for (int r = 0; r < rows; r++) {
      weigh(run, span.begin_of(first + r) - page * kLanes, span.end_of(first + r) - page * kLanes,
            *from_row(own, r).data, softmax_of(own, r), from_row(scores, r).data);
    }
    multiply(scores, rows, IntegerValues{run, own}, panels, from_row(task.out, first));
  }
}

void attend_in_integers(const AttentionTask& task) {
  const int rows = task.tokens * task.group;
  const int size = panels_for(task.value_size) * kLanes;
  const Rows scores{task.scratch, kAttentionRowScratch};
  const Rows queries{from_row(scores, smaller(rows, kTileRows)).data + kLanes / 2,
                     size_t(kLanes + panels_for(task.key_size) * kLanes)};
  for (int row = 0; row < rows; row++) {
    to_fixed_point(from_row(task.queries, row).data, task.key_size, Scaling::activation,
                   from_row(queries, row).data);
    softmax_of(queries, row) = {-kInfinity, 0, 0, 0};
    __builtin_memset(from_row(task.out, row).data, 0, size * sizeof(float));
  }
  for_each_span(task, [&](int start) { attend_integer_span(task, start, queries, scores); });
  for (int row = 0; row < rows; row++) {
    float* out = from_row(task.out, row).data;
    const float share = 1 / softmax_of(queries, row).sum;
    for (int i = 0; i < size; i += kWidth) store(out + i, load(out + i) * share);
    rotate(out, size, out);
  }
}

}  // namespace
}  // namespace partywall
