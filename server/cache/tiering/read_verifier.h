// Checks the chunks that are read from a tier, and deals with damage that any reader has found. Any
// thread may call it, with no lock held.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/cache/feedback/access_tracker.h"
#include "server/cache/stack/tier_stack.h"
#include "server/cache/tiering/patrol_queue.h"
#include "server/cache/tiering/suspect_chunks.h"

namespace kvloft {

class ReadVerifier {
 public:
  ReadVerifier(TierStack& tiers, AccessTracker& accesses) : tiers_(tiers), accesses_(accesses) {}

  // Returns nothing if `pages` hold the chunk, and otherwise why they do not: kEvicted if the tier
  // lacks it, kDamaged, kIoError, or kTierDown, after which the read may still land in the pages.
  // It counts the read, and drops a damaged copy from its tier. It may checksum the whole chunk, so
  // it is not for an RPC thread.
  std::optional<Miss> VerifyTierRead(Level level, const ChunkInfo& chunk,
                                     absl::Span<const Bytes> pages,
                                     const absl::StatusOr<ReadResult>& result);

  // Drops a sealed chunk of the pool whose bytes have failed their checksum. The chunk is counted
  // once, however many readers find the damage. The Patrol then logs it and has it replaced.
  void DropFromPool(const Pin& pin);

  SuspectChunks& suspects() { return suspects_; }
  PatrolQueue& patrol_queue() { return patrol_queue_; }

 private:
  TierStack& tiers_;
  AccessTracker& accesses_;
  SuspectChunks suspects_;
  PatrolQueue patrol_queue_;
};

}  // namespace kvloft
