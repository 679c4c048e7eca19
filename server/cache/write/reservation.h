// The space in the pool for one store, from its first slice until it is published. No lookup
// can see that space, so a store that is aborted leaves nothing in the pool.
//
// The store's slices may fill it from several threads at once. Publish comes after them all.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "server/cache/feedback/feedback.h"
#include "server/cache/model/engine_blocks.h"
#include "server/cache/model/runtime.h"
#include "server/cache/retention/retention.h"
#include "server/cache/stack/tier_stack.h"
#include "server/cache/tiering/cascade.h"
#include "server/cache/tiering/suspect_chunks.h"
#include "server/cache/tiering/timed_pins.h"

namespace kvloft {

class Reservation {
 public:
  // The parts of the cache that a reservation uses. They outlive it.
  struct Dependencies {
    TierStack& tiers;
    const Retention& retention;
    TimedPins& timed_pins;
    SuspectChunks& suspects;
    Feedback& feedback;
    Runtime& runtime;
    ReasonCounts<StoreDrop>& dropped_chunks;
  };

  // How a store relates to an engine's own cache. See feedback/engine_caches.h.
  struct Terms {
    bool is_offer() const { return !origins.empty(); }

    // Set if the engine goes on holding the chunks.
    std::optional<EngineCaches::Found> engine;
    // Whether the client has asked that the chunks be kept for a time.
    bool kept = false;
    // For an offer, the origin of each position from the store's start on.
    std::vector<Origin> origins;
  };

  // The pages that one chunk is copied into.
  struct Slot {
    size_t index;  // In the chain.
    Pin pin;
    std::optional<uint64_t> checksum;  // If the copy computed it on the way.
    // These two are set if a tier writes the chunk while it is being copied.
    std::shared_ptr<WriteSource> source;
    std::shared_ptr<Pin> pin_for_tiers;
  };

  // Skips the chunks that some tier holds, and allocates for the others, head first, until the pool
  // has no more space. The rest are counted as dropped.
  Reservation(const Dependencies& cache, std::shared_ptr<const Chain> chain,
              const EngineBlocks& blocks, uint32_t slices, const Terms& terms);

  const Chain& chain() const { return *chain_; }
  absl::Span<Slot> slots() { return absl::MakeSpan(slots_); }

  // What the client is told if the store succeeds.
  const TransferResult& result() const { return result_; }
  // How many leading chunks are cached even if it fails.
  uint32_t held_already() const { return held_already_; }

  bool purged() const { return cache_.retention.Purged(chain_->stamp()); }
  // For a store that is waiting for its client. A purge cannot erase reserved pages, so the store
  // must be aborted if it is holding one up. Returns the reason to give.
  std::optional<StoreDrop> BlocksPurge() const;

  // Before the copy, for a store that computes its checksums on the way. Hands the unfilled chunks
  // to each cascade that takes them. The copy must then advance and complete each slot's source.
  void StartWriteThrough(absl::Span<const std::unique_ptr<Cascade>> cascades,
                         InflightTracker& undrained);

  // Makes the chunks visible, and seals them, which gives each its checksum and its record in the
  // pool's table. A checksum that the copy did not compute is computed in the background. Once all
  // are sealed, the chain goes to each other cascade, which holds `inflight` until it has written
  // it.
  void Publish(absl::Span<const std::unique_ptr<Cascade>> cascades, InflightGuard inflight);
  // In place of Publish: counts the chunks as dropped.
  void Abort(StoreDrop reason);

 private:
  // Why a chunk has got no space. One that the pool has declined does not count as dropped.
  struct Refusal {
    std::optional<StoreDrop> drop;
  };

  void ReserveStore(const EngineBlocks& blocks, bool kept);
  void ReserveOffer(const EngineBlocks& blocks, absl::Span<const Origin> origins);
  bool PinIfCached(const ChunkId& id, bool has_blocks);
  Room::Limit LimitFor(const ChunkInfo& chunk, Fate fate) const;
  std::optional<Refusal> Allocate(size_t index, const Origin& origin, const Room& room);
  std::vector<std::string> Origins() const;
  void RankPublished();
  void DiscardUnverifiedCopies(const ChunkId& id);

  const Dependencies cache_;
  Pool& pool_;
  const std::shared_ptr<const Chain> chain_;
  const uint32_t start_;
  const uint32_t end_;
  const std::optional<EngineCaches::Found> engine_;
  const bool is_offer_;
  const std::optional<uint32_t> socket_;
  ThreadPool* const checksum_pool_;  // A GPU's own threads, or null for the workers.
  const absl::Time began_;
  Access access_;  // That of an offer has only a request's number.
  // The chunks for which the store has blocks. Those of an offer each have a last use.
  std::vector<ChunkId> with_blocks_;
  std::vector<LastUse> last_uses_;
  std::vector<ChunkId> wanted_;  // Those that have been missed while an engine held them.
  std::vector<Slot> slots_;
  std::vector<Pin> only_copies_;  // The chain's other chunks that only the pool has.
  // The cascades of StartWriteThrough, and what each has declined.
  std::vector<std::pair<const Cascade*, Cascade::Declined>> written_through_;
  TransferResult result_;
  uint32_t held_already_ = 0;
};

}  // namespace kvloft
