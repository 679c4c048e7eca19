// What the seeds of a run have exercised, so that a run which proves nothing fails.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace kvloft::simulation {

enum Count : uint8_t {
  kSeeds,
  kSteps,
  kStores,
  kAskedChunks,
  kLoadedChunks,
  kPromisedChunks,
  kOfferedChunks,
  kCancels,
  kTrespasses,
  kPurges,
  kClockJumps,
  kKills,
  kPowerLosses,
  kDriveErrors,
  kChecksumFailures,
  kEvictions,
  kExpiries,
  kFleets,
  kFirstMeetings,
  kSparedPrompts,
  kPromptsAfterWrongClocks,
  kPurgedPrompts,
  kPendingPurges,
  kRetirements,
  kPartitions,
  kLostPlaces,
  kDamagedPools,
  kSharedChunks,
  kLentChunks,
  kCounts,
};

inline constexpr std::array<const char*, kCounts> kCountNames = {
    "seeds",
    "steps of threads",
    "stores",
    "chunks looked up",
    "chunks loaded and checked",
    "chunks that had to be found",
    "chunks offered and taken",
    "transfers cancelled",
    "uses of another tenant's lease",
    "purges completed",
    "clock jumps",
    "kills",
    "power losses",
    "I/O errors",
    "checksum failures",
    "chunks evicted",
    "chunks expired",
    "fleets",
    "first meetings",
    "prompts that had to outlive a stranger's purge",
    "prompts that had to be found after a wrong clock",
    "prompts that had to miss in a fleet",
    "purges that had to stay pending",
    "places retired",
    "partitions",
    "pools and drives lost in a fleet",
    "live pools damaged",
    "chunks found on a shared tier",
    "chunks found on a peer",
};

// In memory that all processes of the run share.
struct Tally {
  std::array<std::atomic<uint64_t>, kCounts> counts;
  // Of each seed's last roll of the dice. Two runs that differ anywhere differ here.
  std::atomic<uint64_t> digest;
};

inline Tally* tally = nullptr;

inline void Note(Count count, uint64_t times = 1) { tally->counts[count] += times; }

}  // namespace kvloft::simulation
