// The holes of an arena's data file, in pages. Not thread-safe.
//
// The file may fall into zones, such as the memory of each socket. They steer Allocate and no more:
// any range may span two.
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
  // `zone_ends` ascend to `pages`. Without them there is one zone.
  explicit FreeSpace(uint64_t pages, const std::vector<uint64_t>& zone_ends = {});

  uint64_t free_pages() const { return free_pages_; }
  size_t zones() const { return zones_.size(); }
  std::vector<PageRange> Holes() const;

  // The hole that fits best, in `zone` or else in the next that has one, or else several, largest
  // first. Without `zone` the zones take turns. `pages` is at most free_pages().
  absl::InlinedVector<PageRange, 1> Allocate(uint64_t pages,
                                             std::optional<uint32_t> zone = std::nullopt);
  // Takes exactly this range. False, with nothing changed, unless all of it is free.
  bool Take(PageRange range);
  // Takes all that is free of this range, and returns it in order.
  std::vector<PageRange> TakeAllWithin(PageRange range);
  void Free(PageRange range);

 private:
  struct Zone {
    PageRange pages;
    // Of the part of each hole that lies in the zone.
    absl::btree_set<std::pair<uint64_t, uint64_t>> by_count_then_first;
  };

  PageRange BestFit(uint64_t pages, size_t first_zone) const;
  void AddHole(PageRange hole);
  void RemoveHole(PageRange hole);

  absl::btree_map<uint64_t, uint64_t> count_by_first_;
  std::vector<Zone> zones_;
  size_t turn_ = 0;
  uint64_t free_pages_ = 0;
};

}  // namespace kvloft
