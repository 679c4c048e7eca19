// A best-fit allocator of the pages of an arena's data file. It tracks the *holes*, which are the
// free ranges, and coalesces adjacent ones. Not thread-safe.
//
// The file may be divided into zones, such as the memory of each NUMA node. Zones only guide
// Allocate, and any range may span two.
#pragma once

#include <cstdint>
#include <optional>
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
  // `zone_ends` must ascend and end at `pages`. If it is empty there is one zone.
  explicit FreeSpace(uint64_t pages, const std::vector<uint64_t>& zone_ends = {});

  uint64_t free_pages() const { return free_pages_; }
  size_t zones() const { return zones_.size(); }
  std::vector<PageRange> Holes() const;

  // Takes the best-fitting hole in `zone`, or else in the next zone that has one. If no hole is
  // large enough it takes several, largest first. Without `zone` it goes round-robin through the
  // zones. `pages` must not exceed free_pages().
  absl::InlinedVector<PageRange, 1> Allocate(uint64_t pages,
                                             std::optional<uint32_t> zone = std::nullopt);
  // Takes exactly this range. Returns false, and changes nothing, unless all of it is free.
  bool Take(PageRange range);
  // Takes the free parts of this range, and returns them in order.
  std::vector<PageRange> TakeAllWithin(PageRange range);
  void Free(PageRange range);

 private:
  struct Zone {
    PageRange pages;
    // The part of each hole that lies in this zone.
    absl::btree_set<std::pair<uint64_t, uint64_t>> by_count_then_first;
  };

  PageRange BestFit(uint64_t pages, size_t first_zone) const;
  void AddHole(PageRange hole);
  void RemoveHole(PageRange hole);

  absl::btree_map<uint64_t, uint64_t> count_by_first_;
  std::vector<Zone> zones_;
  size_t next_zone_ = 0;
  uint64_t free_pages_ = 0;
};

}  // namespace kvloft
