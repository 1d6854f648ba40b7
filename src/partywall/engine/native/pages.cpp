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

// Calls visit(part, index, claim) for each of a segment's pages and side pages.
template <class Visit>
void for_each_page(const Segment& segment, const Visit& visit) {
  for (size_t index = 0; index < segment.pages.size(); index++) {
    visit(0, index, PageClaim{segment.pages[index], segment.incarnations[index]});
  }
  for (const auto& [index, claims] : segment.side_pages) {
    for (size_t side = 0; side < claims.size(); side++) visit(1 + side, index, claims[side]);
  }
}

void check_extent(const Segment& segment) {
  if (segment.start < 0 || segment.tokens.empty() ||
      int64_t(segment.pages.size()) != (end_of(segment) + kLanes - 1) / kLanes ||
      segment.incarnations.size() != segment.pages.size()) {
    throw Violation("bounds: a sequence's pages do not match its length");
  }
}

void check_side_extent(const SideLayout& layout, const Segment& segment) {
  const size_t count = segment.pages.size();
  bool whole = std::ranges::all_of(segment.side_pages, [&](const auto& side) {
    return side.first < count && side.second.size() == layout.pages;
  });
  const size_t oldest = std::max(0, segment.start - layout.lookback) / kLanes;
  for (size_t index = oldest; layout.pages > 0 && index < count; index++) {
    const bool may_pass =
        layout.recurrent && !rows_below(segment.start, index) && index + 1 < count;
    whole = whole && (may_pass || segment.side_pages.contains(index));
  }
  if (!whole) throw Violation("bounds: a sequence's side pages do not match its position");
}

void check_owner(const PageTable& table, const Segment& segment, size_t index, PageClaim claim) {
  const auto [page, incarnation] = claim;
  const uint64_t owner = table.owners[page];
  const bool reads_public = owner == kPublicOwner && !writes_to(segment, index);
  if (owner == kNoOwner || (owner != segment.owner && !reads_public)) {
    throw Violation("ownership: a page belongs to another domain");
  }
  if (table.incarnations[page] != incarnation) {
    throw Violation("ownership: a page was released while a sequence still held it");
  }
}

// Equality forbids both reading a row that was never written and writing over one that was.
void check_length(const PageTable& table, int64_t length, size_t index, int64_t page) {
  if (table.written[page] != rows_below(length, index)) {
    throw Violation("bounds: a sequence's position differs from its written length");
  }
}

}  // namespace

std::vector<PageAddresses> open_pages(const PageTable& table, const SideLayout& layout,
                                      const std::vector<Segment>& segments, Access access) {
  if (access == Access::roll_back && layout.recurrent) {
    throw Violation("bounds: recurrent state cannot be rolled back");
  }
  std::vector<PageAddresses> opened;
  std::vector<int64_t> targets;
  for (const Segment& segment : segments) {
    check_extent(segment);
    check_side_extent(layout, segment);
    const int64_t length = access == Access::write ? segment.start : end_of(segment);
    PageAddresses& addresses =
        opened.emplace_back(1 + layout.pages, std::vector<uint16_t*>(segment.pages.size()));
    for_each_page(segment, [&](size_t part, size_t index, PageClaim claim) {
      const int64_t page = claim.first;
      if (page < 0 || size_t(page) >= table.count) throw Violation("bounds: no such page");
      check_owner(table, segment, index, claim);
      check_length(table, length, index, page);
      if (writes_to(segment, index)) targets.push_back(page);
      addresses[part][index] = table.data + size_t(page) * table.f16_per_page;
    });
  }
  std::sort(targets.begin(), targets.end());
  if (std::adjacent_find(targets.begin(), targets.end()) != targets.end()) {
    throw Violation("ownership: a page has two writers");
  }
  return opened;
}

void close_pages(const PageTable& table, const std::vector<Segment>& segments, Access access) {
  for (const Segment& segment : segments) {
    const int64_t length = access == Access::write ? end_of(segment) : segment.start;
    for_each_page(segment, [&](size_t, size_t index, PageClaim claim) {
      if (writes_to(segment, index)) table.written[claim.first] = rows_below(length, index);
    });
  }
}

}  // namespace partywall
