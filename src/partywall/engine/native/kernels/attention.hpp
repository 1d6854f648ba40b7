// Causal attention over cache pages, one span of positions at a time.
#pragma once

#include "kernels/elementwise.hpp"
#include "kernels/spans.hpp"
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
  int key_size;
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
    for (size_t k = 0; k < size_t(key_size); k++) {
      // Pages lie far apart, so the hardware cannot guess the next one.
      PARTYWALL_UNROLL
      for (int p = 0; p < PanelCount; p++) __builtin_prefetch(next[p] + k * kLanes);
      add_f16(sums, in, k, [&](int p) { return keys[p] + k * kLanes; });
    }
    sums.each(out, [](Floats& sum, float* at, int, int, int) { store(at, sum); });
  }
};

// The inputs are positions `begin` to `end` of a span; no other row of a page is touched.
struct ValueProduct {
  uint16_t* const* pages;
  size_t offset;
  int row_size;
  int begin, end;
  bool goes_on;  // whether each chain starts from the value that is in `out`

  template <int RowCount, int PanelCount>
  PARTYWALL_TILE void run(Rows in, int panel, Rows out) const {
    Tile<Floats, RowCount, PanelCount> sums{};
    if (goes_on) sums.each(out, [](Floats& sum, float* at, int, int, int) { sum = load(at); });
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
  const SpanView span{task, start};
  const int first = span.first_row();
  const int last = span.last_row();
  uint16_t* const* pages = task.pages + start / kLanes;

  const int first_page = span.begin_of(first) / kLanes;
  const int page_count = panels_for(span.end_of(last)) - first_page;
  multiply(from_row(task.queries, first), last + 1 - first,
           KeyProduct{pages + first_page, task.offset, task.key_size, page_count}, page_count,
           {from_row(scores, first).data + first_page * kLanes, scores.stride});
  for (int row = first; row <= last; row++) {
    RowState& state = state_of(scores, row);
    // From the start of a page, so that a position always joins the same lane of the sum.
    const int from = span.begin_of(row) / kLanes * kLanes;
    float* weights = from_row(scores, row).data;
    for (int k = from; k < span.begin_of(row); k++) weights[k] = -kInfinity;
    state.span_sum = exponentiate_with(weights + from, span.end_of(row) - from, &state.span_max,
                                       [](Floats x) { return shortened(exponential(x)); });
  }

  const int panels = panels_for(task.value_size);
  const size_t offset = task.offset + panels_for(task.key_size) * kLanes * kLanes;
  const auto add_values = [&](int row, int rows, int begin, int end, bool goes_on) {
    const ValueProduct values{pages, offset, panels * kLanes, begin, end, goes_on};
    multiply(from_row(scores, row), rows, values, panels, from_row(sums, row));
  };
  // All rows go together over the positions that they all see, and alone before and after those.
  const bool staggered = span.begin_of(first) < span.begin_of(last);
  for (int row = first; row <= last && staggered; row += task.group) {
    add_values(row, task.group, span.begin_of(row), span.begin_of(last), false);
  }
  add_values(first, last + 1 - first, span.begin_of(last), span.end_of(first), staggered);
  for (int row = first + task.group; row <= last && span.end_of(first) < kSpan; row += task.group) {
    add_values(row, task.group, span.end_of(first), span.end_of(row), true);
  }
  for (int row = first; row <= last; row++) {
    const bool sees_earlier = start > 0 && span.position_of(row) + 1 < task.window;
    merge_span(state_of(scores, row), from_row(sums, row).data, panels * kLanes, !sees_earlier,
               from_row(task.out, row).data);
  }
}

void attend(const AttentionTask& task) {
  const int rows = task.tokens * task.group;
  const int size = panels_for(task.value_size) * kLanes;
  const Rows scores{task.scratch, kAttentionRowScratch};       // [rows][kSpan], then a RowState
  const Rows sums{from_row(scores, rows).data, size_t(size)};  // [rows][value_size], of one span
  for_each_span(task, [&](int start) { attend_span(task, start, scores, sums); });
  for (int row = 0; row < rows; row++) {
    float* out = from_row(task.out, row).data;
    for (int i = 0; i < size; i += kWidth) {
      store(out + i, load(out + i) / state_of(scores, row).sum);
    }
  }
}

}  // namespace
}  // namespace partywall
