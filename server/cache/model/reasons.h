// Why tokens were not delivered, and why chunks were not kept. Any thread may count.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>

#include "server/cache/model/stats.h"

namespace kvloft {

enum class Miss : uint8_t {
  // No tier holds the chunk. These six are in the order of Fate.
  kNeverSeen,
  kEvicted,
  kDeclined,  // The pool had no room for it, or a tier did not admit it.
  kFailed,    // Its store was cancelled or broke off.
  kDamaged,   // Every copy failed its checksum.
  kOnEngine,  // It was left to an engine's own cache, which has not offered it since.

  kIncomplete,  // Some groups have what they need at that boundary, and others do not.
  kNotLoaded,   // It was a hit, but the lease ended without a load.
  kIoError,
  kCopyFailed,
  kCancelled,  // By the client, or by its death.
  kDeadline,
  kTierDown,  // A tier holds the chunk, but hangs or has its breaker open.
  kTooSlow,   // A tier holds it, but computing it is quicker.
  kPurged,
  kExpired,
  kOverQuota,  // A tier holds it, but the tenant has leased all that it may.
};

constexpr auto NamesOf(Miss /*unused*/) {
  return std::array{"never_seen", "evicted",    "declined", "failed",      "damaged",   "on_engine",
                    "incomplete", "not_loaded", "io_error", "copy_failed", "cancelled", "deadline",
                    "tier_down",  "too_slow",   "purged",   "expired",     "over_quota"};
}

// Why a chunk did not get into the pool.
enum class StoreDrop : uint8_t {
  kPoolFull,  // Of chunks in use, or of the same prompt's head.
  kTooLarge,  // For the whole pool.
  kNoMemory,  // Something else has filled the pool's file system.
  kCopyFailed,
  kCancelled,
  kIncomplete,  // A slice failed, never came or did not fit the others.
  kOverQuota,   // The tenant's leases and stores pin all of the pool that it may.
  kPurged,      // A purge came while it was being stored.
};

constexpr auto NamesOf(StoreDrop /*unused*/) {
  return std::array{"pool_full", "too_large",  "no_memory",  "copy_failed",
                    "cancelled", "incomplete", "over_quota", "purged"};
}

// Why a chunk did not get from the pool into a secondary tier.
enum class CascadeDrop : uint8_t {
  kBacklog,  // It left the pool before the tier got to it.
  kTierFull,
  kIoError,
  kTierDown,
  kUnread,  // What its namespace writes to the tier is not being read.
  kOverBudget,
};

constexpr auto NamesOf(CascadeDrop /*unused*/) {
  return std::array{"backlog", "tier_full", "io_error", "tier_down", "unread", "over_budget"};
}

template <typename Reason>
std::string NameOf(Reason reason) {
  return NamesOf(reason)[static_cast<size_t>(reason)];
}

template <typename Reason>
class ReasonCounts {
 public:
  void Add(Reason reason, uint64_t count) { counts_[static_cast<size_t>(reason)] += count; }

  CountByReason Read() const {
    CountByReason counts;
    for (size_t i = 0; i < counts_.size(); ++i) counts[NamesOf(Reason{})[i]] = counts_[i];
    return counts;
  }

 private:
  std::array<std::atomic<uint64_t>, NamesOf(Reason{}).size()> counts_{};
};

}  // namespace kvloft
