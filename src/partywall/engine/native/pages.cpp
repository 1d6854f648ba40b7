#include "pages.hpp"

#include <algorithm>

#include "kernels/kernels.hpp"

namespace partywall {
namespace {

int64_t end_of(const Segment& segment) { return segment.start + int64_t(segment.tokens.size()); }

// How many rows of a sequence's page lie below `length`.
int rows_below(int64_t length, size_t index) {
  return int(std::clamp<int64_t>(length - int64_t(index) * kLanes, 0, kLanes));
}

bool writes_to(const Segment& segment, size_t index) {
  return rows_below(segment.start, index) < kLanes;
}

void check_extent(const PageTable& table, const Segment& segment) {
  if (segment.start < 0 || segment.tokens.empty() ||
      int64_t(segment.pages.size()) != (end_of(segment) + kLanes - 1) / kLanes ||
      segment.incarnations.size() != segment.pages.size()) {
    throw Violation("bounds: a sequence's pages do not match its length");
  }
  for (const int64_t page : segment.pages) {
    if (page < 0 || size_t(page) >= table.count) throw Violation("bounds: no such page");
  }
}

void check_owner(const PageTable& table, const Segment& segment, size_t index) {
  const uint64_t owner = table.owners[segment.pages[index]];
  const bool reads_public = owner == kPublicOwner && !writes_to(segment, index);
  if (owner == kNoOwner || (owner != segment.owner && !reads_public)) {
    throw Violation("ownership: a page belongs to another domain");
  }
  if (table.incarnations[segment.pages[index]] != segment.incarnations[index]) {
    throw Violation("ownership: a page was released while a sequence still held it");
  }
}

// Equality forbids both reading a row that was never written and writing over one that was.
void check_length(const PageTable& table, const Segment& segment, size_t index) {
  if (table.written[segment.pages[index]] != rows_below(segment.start, index)) {
    throw Violation("bounds: a sequence's position differs from its written length");
  }
}

}  // namespace

std::vector<PageAddresses> open_pages(const PageTable& table,
                                      const std::vector<Segment>& segments) {
  std::vector<PageAddresses> opened;
  std::vector<int64_t> targets;
  for (const Segment& segment : segments) {
    check_extent(table, segment);
    PageAddresses& addresses = opened.emplace_back();
    for (size_t index = 0; index < segment.pages.size(); index++) {
      check_owner(table, segment, index);
      check_length(table, segment, index);
      if (writes_to(segment, index)) targets.push_back(segment.pages[index]);
      addresses.push_back(table.data + size_t(segment.pages[index]) * table.f16_per_page);
    }
  }
  std::sort(targets.begin(), targets.end());
  if (std::adjacent_find(targets.begin(), targets.end()) != targets.end()) {
    throw Violation("ownership: a page has two writers");
  }
  return opened;
}

void mark_written(const PageTable& table, const std::vector<Segment>& segments) {
  for (const Segment& segment : segments) {
    for (size_t index = segment.start / kLanes; index < segment.pages.size(); index++) {
      table.written[segment.pages[index]] = rows_below(end_of(segment), index);
    }
  }
}

}  // namespace partywall
