// Answers lookups. Any thread may call it, with no lock held.
//
// An engine's scheduler waits for a lookup, so only finding and leasing the hit come before the
// answer. The same thread then learns from it: the forecast, the order of eviction, admission,
// read-ahead and the counts.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/model/attachments.h"
#include "server/cache/read/lease_table.h"

namespace kvloft {

class LookupPath {
 public:
  enum class Peers { kAsk, kLeaveOut };

  LookupPath(Hierarchy& hierarchy, Promoter& promoter, LeaseTable& leases)
      : hierarchy_(hierarchy), promoter_(promoter), leases_(leases) {}

  // `owner` may be null. It answers at once, unless it has to ask peers.
  void Start(std::shared_ptr<const Namespace> space, std::shared_ptr<Attachment> owner,
             LookupParams params, Peers peers, LookupDone done);
  // Returns when every lookup that has been answered has had all of its effects. Whatever could
  // tell the difference calls it first.
  void FlushPendingAccesses();
  // The same for the lease's own lookup, so that a load seldom waits for another's.
  void FlushPendingAccesses(const Lease& lease) {
    if (!lease.learned()) FlushPendingAccesses();
  }

  Latencies latency() const { return latency_.Read(); }

 private:
  struct Lookup {
    absl::Time began;
    std::shared_ptr<Attachment> owner;
    LookupParams params;
    std::shared_ptr<const Chain> chain;
    // The rest comes with the answer.
    std::shared_ptr<Hit> hit;
    std::shared_ptr<Lease> lease;
    LeaseTable::Earlier earlier;
  };

  void Answer(Lookup lookup, std::vector<FoundChunk> head, LookupDone done);
  absl::StatusOr<LookupResult> TakeLease(Lookup& lookup);
  void Learn(Lookup& lookup);
  void StartReadAhead(const Lookup& lookup);

  Hierarchy& hierarchy_;
  Promoter& promoter_;
  LeaseTable& leases_;
  LatencyHistogram latency_;

  Mutex learning_mutex_;  // Taken before any other lock.
  Mutex mutex_;
  // At most one for each thread that is in Answer.
  std::vector<Lookup> answered_ ABSL_GUARDED_BY(mutex_);
  std::atomic<size_t> unlearned_ = 0;  // Those, and the ones that FlushPendingAccesses has taken.
};

}  // namespace kvloft
