// The loads under way. Any thread may call it.
//
// A load walks its chunks head first, and copies each as it arrives, so reads, checksums and copies
// overlap. It has only a window of them in hand at a time, so it may be larger than the pool.
//
// Where the CPU copies whole chunks it verifies them on the way. One that fails is dropped from the
// pool, fetched from a tier and copied again. The other loads leave their chunks to the Patrol.
#pragma once

#include <memory>
#include <optional>

#include "absl/container/flat_hash_set.h"
#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/model/engine_blocks.h"
#include "server/cache/read/lease_table.h"
#include "server/cache/tiering/promoter.h"

namespace kvloft {

class LoadPath {
 public:
  // See LoadParams.
  struct Timeouts {
    absl::Duration whole;
    std::optional<absl::Duration> progress;
  };

  LoadPath(Hierarchy& hierarchy, Promoter& promoter, LeaseTable& leases)
      : hierarchy_(hierarchy), promoter_(promoter), leases_(leases) {}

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

  Hierarchy& hierarchy_;
  Promoter& promoter_;
  LeaseTable& leases_;
  LatencyHistogram latency_;
  mutable Mutex mutex_;
  absl::flat_hash_set<std::shared_ptr<Load>> loads_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
