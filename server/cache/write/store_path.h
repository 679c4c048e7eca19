// The write path: copies chunks from an engine into the pool, and from there to the tiers. Any
// thread may call it.
//
// One store, from end to end:
//
// 1. A client (in Python, _transfer.py) sends a Store, which server/rpc/services/services.cc passes
//    to Cache::Store. That runs on an RPC thread, and calls Start with one rank's slice. Join finds
//    the Store that the other ranks' slices share. The first slice makes the Reservation, under the
//    Store's lock: it skips the chunks that are cached, and allocates pages in the pool for the
//    rest.
// 2. Start posts Slice::Run to a worker, or calls it at once if a GPU makes the copy. Slice::Step,
//    under the slice's own lock, hands batches to EngineMemory. The copies run with no lock held,
//    on the workers or on a GPU's stream, and each ends in Slice::Copied and another Step.
// 3. After the last batch, Step checks the fence. That proves that the engine did not reuse its
//    blocks while they were being read.
// 4. Slice::Finish of the last slice calls Reservation::Publish, with no lock held. The chunks are
//    now visible to lookups, and the client gets its answer.
// 5. Once they are sealed, Cascade::Add queues them for each tier. Cascade::Write, under the
//    cascade's lock, passes each through the TierGuard to Tier::Write, which only queues the work.
// 6. On a disk tier, DiskTier::Write picks a DriveBay. Drive::Write allocates in that drive's arena
//    on its kvloft-table thread, and kvloft-uring writes the bytes. Back on kvloft-table,
//    Drive::Commit writes the record and publishes the chunk, and Cascade::Written starts the next
//    write.
//
// Where the CPU copies a store of one slice and one part, and a disk tier has nothing else to
// write, steps 5 and 6 begin before step 2, in Reservation::StartWriteThrough. The drive then
// follows the copy through a WriteSource, and commits each chunk once the fence has been checked
// after its batch. So a store that fails may leave some of its chunks on a drive, and they are
// exact.
//
// A slice may also come in parts, each a call of its own, when the client stages it through a
// buffer that is smaller than the store.
//
// An offer is a store of chunks that an engine is about to evict. See
// feedback/engine_caches.h.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/fair_limiter.h"
#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/write/store.h"

namespace kvloft {

class StorePath {
 public:
  StorePath(TierStack& tiers, const Retention& retention, TimedPins& timed_pins,
            SuspectChunks& suspects, Feedback& feedback, Runtime& runtime);

  // `blocks` stands for `params.transfer`. `done` is left alone on an error.
  absl::Status Start(std::unique_ptr<EngineBlocks> blocks, const StoreParams& params,
                     TransferDone& done);

  // Aborts the stores whose other slices or parts are overdue or whose ranks are gone. With `all`,
  // it aborts every store that is waiting for its client.
  void CancelExpired(bool all = false);

  // Tracks each published store until every cascade has written or dropped its chunks.
  InflightTracker& undrained() { return undrained_; }
  Cascade& cascade(Level level) const { return *cascades_[level - 1]; }
  // Slices being copied, and stores that hold a reservation for slices to come.
  size_t size() const;
  CountByReason dropped_chunks() const { return dropped_chunks_.Read(); }
  Latencies latency() const { return latency_.Read(); }

 private:
  class Slice;
  struct Waiting {
    std::shared_ptr<Store> store;
    uint32_t absent_slices = 0;
    absl::Time deadline;
    FairLimiter::Permit permit;
  };
  struct Joined {
    std::shared_ptr<Store> store;
    std::shared_ptr<Reservation> reservation;
  };

  // The number of the attachment, and the generation of the fence.
  using SliceKey = std::pair<uint64_t, uint64_t>;

  absl::Status Continue(std::unique_ptr<EngineBlocks> part, TransferDone& done);
  absl::StatusOr<Joined> Join(const StoreParams& params, const EngineBlocks& blocks,
                              uint32_t slices, const std::string& store_id);
  absl::StatusOr<Reservation::Terms> TermsOf(const StoreParams& params, const EngineBlocks& blocks,
                                             const Origin& stamp) const;
  // The store that waits for slices under this id, or else `own`, which waits from now on.
  absl::StatusOr<std::shared_ptr<Store>> Meet(const Namespace& space, const std::string& store_id,
                                              std::shared_ptr<Store> own);
  std::vector<std::shared_ptr<Store>> WaitingStores() const;

  ReasonCounts<StoreDrop> dropped_chunks_;
  const Reservation::Dependencies cache_;
  FairLimiter waiting_limiter_;
  FairLimiter chunks_;
  InflightTracker undrained_;
  std::vector<std::unique_ptr<Cascade>> cascades_;
  LatencyHistogram latency_;
  std::atomic<size_t> slices_ = 0;
  mutable Mutex mutex_{LockRank::kCacheTable};
  // An aborted store stays too, so that its late slices learn of it.
  absl::flat_hash_map<std::pair<NamespaceId, std::string>, Waiting> waiting_
      ABSL_GUARDED_BY(mutex_);
  // The slices that come in parts, from their opening until they end.
  absl::flat_hash_map<SliceKey, std::shared_ptr<Slice>> in_parts_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
