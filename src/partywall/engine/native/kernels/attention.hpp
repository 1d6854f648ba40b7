// Causal attention over cache pages, one span of positions at a time.
#pragma once

#include "kernels/elementwise.hpp"
#include "kernels/tiles.hpp"

namespace partywall {
namespace {

// Adds input `k` times a vector of f16s to each sum. A sum is one such chain, in order of k.
template <int RowCount, int PanelCount, class Address>
PARTYWALL_INLINE void add_f16(Tile<Floats, RowCount, PanelCount>& sums, Rows in, size_t k,
                              Address panel) {
  sums.update([&](int r) { return splat(in.data[r * in.stride + k]); },
              [&](int p, int lane) { return widen(load<F16s>(panel(p) + lane)); }, multiply_add);
}

// A page of keys is one panel, whose outputs are its tokens' scores.
struct KeyProduct {
  uint16_t* const* pages;
  size_t offset;
  int head_size;
  int page_count;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    const uint16_t *keys[PanelCount], *next[PanelCount];
    PARTYWALL_UNROLL
    for (int p = 0; p < PanelCount; p++) {
      keys[p] = pages[panel + p] + offset;
      next[p] = pages[smaller(panel + PanelCount + p, page_count - 1)] + offset;
    }
    Tile<Floats, RowCount, PanelCount> sums{};
    for (size_t k = 0; k < size_t(head_size); k++) {
      // Pages lie far apart, so the hardware cannot guess the next one.
      PARTYWALL_UNROLL
      for (int p = 0; p < PanelCount; p++) __builtin_prefetch(next[p] + k * kLanes);
      add_f16(sums, in, k, [&](int p) { return keys[p] + k * kLanes; });
    }
    sums.each(out, [](Floats& sum, float* at, int, int, int) { store(at, sum); });
  }
};

// The inputs are positions `begin` to `end` of a span; no other row of a page is touched. Unless
// `begin` is zero, each chain goes on from the value that is in `out`.
struct ValueProduct {
  uint16_t* const* pages;
  size_t offset;
  int row_size;
  int begin, end;

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    Tile<Floats, RowCount, PanelCount> sums{};
    if (begin > 0) sums.each(out, [](Floats& sum, float* at, int, int, int) { sum = load(at); });
    for (int k = begin; k < end;) {
      const size_t within = offset + k % kLanes * row_size + panel * kLanes;
      const int stop = smaller(end, (k / kLanes + 1) * kLanes);
      const uint16_t* row = pages[k / kLanes] + within;
      const uint16_t* next = pages[smaller(stop, end - 1) / kLanes] + within;
      for (; k < stop; k++, row += row_size, next += row_size) {
        PARTYWALL_UNROLL
        for (int p = 0; p < PanelCount; p += 2) __builtin_prefetch(next + p * kLanes);
        add_f16(sums, in, k, [&](int p) { return row + p * kLanes; });
      }
    }
    sums.each(out, [](Floats& sum, float* at, int, int, int) { store(at, sum); });
  }
};

// Sits after a row's scores.
struct RowState {
  float span_max, span_sum, max, sum;
};

PARTYWALL_INLINE RowState& state_of(Rows scores, int row) {
  return *reinterpret_cast<RowState*>(from_row(scores, row).data + kSpan);
}

// Rescales the spans so far and the new one to their common maximum, and adds them.
void merge_span(RowState& state, const float* span, int size, bool first, float* total) {
  if (first) {
    state.max = state.span_max;
    state.sum = state.span_sum;
    __builtin_memcpy(total, span, size * sizeof(float));
    return;
  }
  const float max = state.max > state.span_max ? state.max : state.span_max;
  const Floats old_scale = exponential(splat(state.max - max));
  const Floats new_scale = exponential(splat(state.span_max - max));
  state.max = max;
  state.sum = state.sum * old_scale[0] + state.span_sum * new_scale[0];
  for (int i = 0; i < size; i += kWidth) {
    store(total + i, load(total + i) * old_scale + load(span + i) * new_scale);
  }
}

void attend_span(const AttentionTask& task, int start, Rows scores, Rows sums) {
  const int panels = panels_for(task.head_size);
  const int size = panels * kLanes;
  const auto visible = [&](int row) {
    return smaller(kSpan, task.first_position + row / task.group + 1 - start);
  };
  const int first = start > task.first_position ? (start - task.first_position) * task.group : 0;
  const int end = task.tokens * task.group;
  uint16_t* const* pages = task.pages + start / kLanes;

  const int page_count = panels_for(visible(end - 1));
  multiply(from_row(task.queries, first), end - first,
           KeyProduct{pages, task.offset, task.head_size, page_count}, page_count,
           from_row(scores, first));
  for (int row = first; row < end; row++) {
    RowState& state = state_of(scores, row);
    state.span_sum = exponentiate_with(from_row(scores, row).data, visible(row), &state.span_max,
                                       [](Floats x) { return shortened(exponential(x)); });
  }

  // All rows share the positions that the first one sees; later tokens then go on alone.
  ValueProduct values{pages, task.offset + size * kLanes, size, 0, visible(first)};
  multiply(from_row(scores, first), end - first, values, panels, from_row(sums, first));
  values.begin = values.end;
  for (int row = first + task.group; row < end && values.begin < kSpan; row += task.group) {
    values.end = visible(row);
    multiply(from_row(scores, row), task.group, values, panels, from_row(sums, row));
  }
  for (int row = first; row < end; row++) {
    merge_span(state_of(scores, row), from_row(sums, row).data, size, start == 0,
               from_row(task.out, row).data);
  }
}

void attend(const AttentionTask& task) {
  const int rows = task.tokens * task.group;
  const int size = panels_for(task.head_size) * kLanes;
  const Rows scores{task.scratch, kAttentionRowScratch};       // [rows][kSpan], then a RowState
  const Rows sums{from_row(scores, rows).data, size_t(size)};  // [rows][head_size], of one span
  for (int start = 0; start < task.first_position + task.tokens; start += kSpan) {
    attend_span(task, start, scores, sums);
  }
  for (int row = 0; row < rows; row++) {
    float* out = from_row(task.out, row).data;
    for (int i = 0; i < size; i += kWidth) {
      store(out + i, load(out + i) / state_of(scores, row).sum);
    }
  }
}

}  // namespace
}  // namespace partywall
