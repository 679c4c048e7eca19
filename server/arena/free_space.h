// The holes of an arena's data file, in pages. Not thread-safe.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/container/btree_map.h"
#include "absl/container/btree_set.h"
#include "absl/container/inlined_vector.h"

namespace kvloft {

struct PageRange {
  uint64_t first = 0;
  uint64_t count = 0;

  uint64_t end() const { return first + count; }
  friend bool operator==(const PageRange&, const PageRange&) = default;
};

class FreeSpace {
 public:
  explicit FreeSpace(uint64_t pages);

  uint64_t free_pages() const { return free_pages_; }
  std::vector<PageRange> Holes() const;

  // The hole that fits best, or else several, largest first. `pages` is at most free_pages().
  absl::InlinedVector<PageRange, 1> Allocate(uint64_t pages);
  // Takes exactly this range. False, with nothing changed, unless all of it is free.
  bool Take(PageRange range);
  // Takes all that is free of this range, and returns it in order.
  std::vector<PageRange> TakeAllWithin(PageRange range);
  void Free(PageRange range);

 private:
  void AddHole(PageRange hole);
  void RemoveHole(PageRange hole);

  absl::btree_map<uint64_t, uint64_t> count_by_first_;
  absl::btree_set<std::pair<uint64_t, uint64_t>> by_count_then_first_;
  uint64_t free_pages_ = 0;
};

}  // namespace kvloft
