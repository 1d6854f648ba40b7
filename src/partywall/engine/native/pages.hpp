// The native half of the cache's protection. Python owns the memory and the page table. A step
// gets the address of a page only from here, after its owner, incarnation and length are checked.
// isolation/layout.py says what side pages are. They pass the same checks as the page beside them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <vector>

namespace partywall {

constexpr uint64_t kNoOwner = 0;
constexpr uint64_t kPublicOwner = 1;

struct Violation : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct PageTable {
  size_t count;
  size_t f16_per_page;
  uint16_t* data;
  const uint64_t* owners;
  const uint64_t* incarnations;
  int32_t* written;  // rows of each page that hold a token; only a finished step raises it
};

// What a model's layers will read and write of side pages.
struct SideLayout {
  size_t pages = 0;
  int lookback = 0;
  bool recurrent = false;
};

using PageClaim = std::pair<int64_t, uint64_t>;  // a page, and its incarnation

// One sequence's share of a step.
struct Segment {
  uint64_t owner;
  std::vector<int64_t> pages;  // from position 0 to the last of `tokens`
  std::vector<uint64_t> incarnations;
  std::map<size_t, std::vector<PageClaim>> side_pages;  // by the index in `pages` that they go with
  int start;                                            // the position of tokens[0]
  std::vector<int32_t> tokens;
  int logit_rows;  // how many of the last tokens need logits
};

// [part][index]. Part 0 is a sequence's pages, and the rest their side pages, null where absent.
using PageAddresses = std::vector<std::vector<uint16_t*>>;

// A segment's tokens are about to be written, or have been and are about to be rolled back.
enum class Access { write, roll_back };

// Returns each segment's pages, or throws Violation.
std::vector<PageAddresses> open_pages(const PageTable& table, const SideLayout& layout,
                                      const std::vector<Segment>& segments, Access access);

// Records how far the pages are written, now that the access is over.
void close_pages(const PageTable& table, const std::vector<Segment>& segments, Access access);

}  // namespace partywall
