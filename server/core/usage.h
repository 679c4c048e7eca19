// How full an arena is, and what it has lost.
#pragma once

#include <cstdint>
#include <map>

#include "server/core/origin.h"

namespace kvloft {

struct ArenaUsage {
  // Adds the counts of what has happened, which outlive an arena that is closed.
  void AddCounts(const ArenaUsage& other) {
    evicted_chunks += other.evicted_chunks;
    damaged_at_start += other.damaged_at_start;
    purged_chunks += other.purged_chunks;
    expired_chunks += other.expired_chunks;
  }

  uint64_t capacity_bytes = 0;
  uint64_t used_bytes = 0;
  uint64_t pinned_bytes = 0;
  uint64_t chunks = 0;
  uint64_t evicted_chunks = 0;
  uint64_t damaged_at_start = 0;
  uint64_t purged_chunks = 0;
  uint64_t expired_chunks = 0;
  std::map<NameTag, uint64_t> used_bytes_by_tenant;
};

}  // namespace kvloft
