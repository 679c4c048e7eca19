// The first half of the read path: finds a hit and leases it. The second half is in load_path.h.
// Any thread may call it, with no lock held.
//
// One lookup, from end to end:
//
// 1. Cache::Lookup, on an RPC thread, calls Start. If there are peers, Start asks them about the
//    chunks that this node lacks, and the rest runs on the thread that gets their answer.
// 2. Answer calls FindHit, which pins the chunks in the pool and the tiers, and TakeLease, which
//    puts those pins into the LeaseTable. Each index and the table is locked only briefly. Then it
//    sends the answer.
// 3. RecordAccess does the bookkeeping: the reuse prediction, the order of eviction, admission and
//    the counts. It also starts the read-ahead of chunks that are only on a tier. An engine's
//    scheduler waits for the answer, so this comes after it.
//
// Between steps 2 and 3 the lookup is a pending access. The tenant's next call may arrive first, on
// another thread, and so begins with FlushPendingAccesses. Each tenant has its own pending
// accesses, and its own lock that step 3 holds, so no tenant waits for the whole of another's
// bookkeeping.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "common/histogram.h"
#include "common/mutex.h"
#include "server/cache/feedback/feedback.h"
#include "server/cache/model/attachments.h"
#include "server/cache/read/lease_table.h"
#include "server/cache/stack/tier_stack.h"
#include "server/cache/tiering/peer_reads.h"
#include "server/cache/tiering/promoter.h"

namespace kvloft {

class LookupPath {
 public:
  enum class Peers { kAsk, kLeaveOut };

  LookupPath(const TierStack& tiers, PeerReads& peers, Promoter& promoter, LeaseTable& leases,
             const Retention& retention, Feedback& feedback, const Clock& clock)
      : tiers_(tiers),
        peers_(peers),
        promoter_(promoter),
        leases_(leases),
        retention_(retention),
        feedback_(feedback),
        clock_(clock) {}

  // `owner` may be null. It answers at once, unless it has to ask peers.
  void Start(std::shared_ptr<const Namespace> space, std::shared_ptr<Attachment> owner,
             LookupParams params, Peers peers, LookupDone done);

  // Returns when the access of every answered lookup of the tenant has been recorded.
  void FlushPendingAccesses(absl::string_view tenant);
  // The same for the lease's own lookup, so that a load seldom waits for another's.
  void FlushPendingAccesses(const Lease& lease) {
    if (!lease.access_recorded()) FlushPendingAccesses(lease.chain().space().spec().tenant);
  }
  void FlushAllPendingAccesses();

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
  // Those of one tenant.
  struct PendingAccesses {
    Mutex flush_mutex{LockRank::kPendingAccesses};  // Held while they are recorded.
    // Guarded by LookupPath::mutex_. At most one for each thread that is in Answer.
    std::vector<Lookup> lookups;
    std::atomic<size_t> count = 0;  // Those, and the ones that are being recorded.
  };

  void Answer(Lookup lookup, std::vector<FoundChunk> head, LookupDone done);
  absl::StatusOr<LookupResult> TakeLease(Lookup& lookup);
  void Flush(PendingAccesses& pending);
  void RecordAccess(Lookup& lookup);
  Access RecordFirstLookup(const Lookup& lookup);
  std::optional<Access> RecordLaterLookup(const Lookup& lookup);
  void StartReadAhead(const Lookup& lookup);

  const TierStack& tiers_;
  PeerReads& peers_;
  Promoter& promoter_;
  LeaseTable& leases_;
  const Retention& retention_;
  Feedback& feedback_;
  const Clock& clock_;
  LatencyHistogram latency_;

  Mutex mutex_;
  // By tenant. The configuration bounds the tenants, so entries are never removed.
  std::map<NameTag, PendingAccesses> pending_ ABSL_GUARDED_BY(mutex_);
  std::atomic<size_t> pending_count_ = 0;  // Of all tenants, so that most flushes take no lock.
};

}  // namespace kvloft
