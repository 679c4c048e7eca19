// The second half of the read path: copies a leased hit into an engine's memory. The first half is
// in lookup_path.h. Any thread may call it.
//
// One load, from end to end:
//
// 1. A client (in Python, _transfer.py) sends a Load, which server/rpc/services/services.cc passes
//    to Cache::Load. That runs on an RPC thread, finds the lease and calls Start, which creates a
//    Load.
// 2. Load::Gather, under the load's own lock, walks the chunks head first. One that is in the pool
//    and trusted is ready at once. Any other goes to Promoter::Fetch, which verifies the pool's
//    copy, joins the read that the lookup's read-ahead has begun, or starts one. Once that chunk is
//    verified and in the pool, the promoter calls Load::Arrived, on a drive's kvloft-check thread
//    or on a worker.
// 3. Load::StartBatch, under the same lock, claims the fence, so that the client cannot reuse its
//    blocks meanwhile, and hands a batch of ready chunks to EngineMemory.
// 4. The copy runs with no lock held. Load::Copied, on the thread that made it, verifies the batch,
//    and then takes the lock to report progress and go back to step 2.
// 5. Load::Finish, without that lock, settles the lease, which counts the hit and drops its pins,
//    and sends the answer.
//
// Reads, checksums and copies thus overlap. A load has only a window of chunks in flight, so it may
// be larger than the pool.
//
// Where the CPU copies whole chunks, it verifies them on the way, unless the promoter just has. A
// chunk that fails is dropped from the pool, fetched from a tier and copied again. Other loads
// leave their chunks to the Patrol.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/model/engine_blocks.h"
#include "server/cache/model/runtime.h"
#include "server/cache/read/lease_table.h"
#include "server/cache/stack/tier_stack.h"
#include "server/cache/tiering/promoter.h"
#include "server/cache/tiering/read_verifier.h"

namespace kvloft {

class LoadPath {
 public:
  // See LoadParams.
  struct Timeouts {
    absl::Duration whole;
    std::optional<absl::Duration> progress;
  };

  LoadPath(TierStack& tiers, Promoter& promoter, ReadVerifier& verifier, LeaseTable& leases,
           const Retention& retention, const AccessTracker& accesses, Runtime& runtime)
      : tiers_(tiers),
        promoter_(promoter),
        verifier_(verifier),
        leases_(leases),
        retention_(retention),
        accesses_(accesses),
        runtime_(runtime) {}

  // `lease` is what LeaseTable::FindForLoad gave for `lease_id`. `done` is left alone on an error.
  absl::Status Start(std::unique_ptr<EngineBlocks> blocks, OtherParts others, LeaseId lease_id,
                     std::shared_ptr<Lease> lease, Timeouts timeouts, TransferDone& done);

  // Ends the loads that are cancelled or overdue, or all, as soon as their copies allow. It also
  // renews their leases, which later parts and other ranks may still need.
  void CancelExpired(bool all = false);

  size_t size() const;
  Latencies latency() const { return latency_.Read(); }

 private:
  class Load;

  TierStack& tiers_;
  Promoter& promoter_;
  ReadVerifier& verifier_;
  LeaseTable& leases_;
  const Retention& retention_;
  const AccessTracker& accesses_;
  Runtime& runtime_;
  LatencyHistogram latency_;
  mutable Mutex mutex_;
  absl::flat_hash_set<std::shared_ptr<Load>> loads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
