// Which positions each row of an attention task sees, one span at a time.
#pragma once

#include "kernels/vector.hpp"

namespace partywall {
namespace {

// Positions count from the span's start.
struct SpanView {
  const AttentionTask& task;
  int start;

  int position_of(int row) const { return task.first_position + row / task.group - start; }
  // A row sees the positions from its beginning to just before its end.
  int begin_of(int row) const { return larger(0, position_of(row) + 1 - task.window); }
  int end_of(int row) const { return smaller(kSpan, position_of(row) + 1); }
  // The rows from the first to the last see some of it.
  int first_row() const { return larger(0, -position_of(0)) * task.group; }
  int last_row() const {
    return smaller(task.tokens, kSpan - 1 + task.window - position_of(0)) * task.group - 1;
  }
};

// Calls work(start) for each span that some row sees, oldest first.
template <class Work>
void for_each_span(const AttentionTask& task, Work work) {
  const int oldest = larger(0, task.first_position + 1 - task.window);
  const int end = task.first_position + task.tokens;
  for (int start = oldest / kSpan * kSpan; start < end; start += kSpan) work(start);
}

}  // namespace
}  // namespace partywall
