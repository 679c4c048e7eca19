// Holds each lease until it is loaded, released, replaced or expired. It also remembers recent
// requests, because an engine repeats a lookup while the request waits, and its tokens must be
// counted once. Any thread may call it.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "common/clock.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "server/cache/model/attachments.h"
#include "server/cache/read/lease.h"
#include "server/policy/shards.h"

namespace kvloft {

class LeaseTable {
 public:
  static constexpr absl::Duration kMaxLifetime = absl::Minutes(10);

  // The number of the attachment, and the hash of its request id.
  using RequestKey = std::pair<uint64_t, size_t>;
  struct Request {
    bool seen = false;
    // Nothing until it has had a lookup that counts misses.
    std::optional<uint64_t> counted_chunks;
    std::optional<LeaseId> lease;
    bool lease_counts_misses = false;
    bool counted_unloaded = false;  // One of its leases has ended without a load.
  };
  // A request as its earlier lookups left it.
  struct Earlier {
    Request request;
    std::shared_ptr<Lease> lease;  // Its former lease, whose pins last until this goes.
  };

  explicit LeaseTable(const Clock& clock);

  // Records a lookup of the request, whose `lease` replaces any that it had.
  Earlier RecordRequest(const RequestKey& key, const LookupParams& params,
                        std::optional<LeaseId> lease);
  // `owner` may be null, and `lifetime` zero for the default.
  absl::Status Add(LeaseId id, std::shared_ptr<Lease> lease, std::shared_ptr<Attachment> owner,
                   std::optional<RequestKey> request, absl::Duration lifetime);

  // Null if the lease has ended. A load that has the lease keeps its chunks even if it ends now.
  std::shared_ptr<Lease> FindForLoad(LeaseId id, absl::string_view tenant);
  // Starts the lease's lifetime anew, unless it has ended.
  void Renew(LeaseId id);
  // A load has ended; `settled` is what Lease::Settle said.
  void AfterLoad(LeaseId id, bool delivered, bool settled);
  void Release(LeaseId id, absl::string_view tenant);

  void EndExpired();
  void EndOrphans();
  void EndPurged();
  void EndAll();
  size_t size() const;
  size_t HeldBy(absl::string_view tenant) const { return limiter_.HeldBy(tenant); }

 private:
  struct Entry {
    std::shared_ptr<Lease> lease;
    std::shared_ptr<Attachment> owner;
    std::optional<RequestKey> request;
    absl::Duration lifetime;
    absl::Time expiry;
    FairLimiter::Permit permit;
    FairLimiter::Permit chunks;
  };

  void Forget(const RequestKey& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Entry* Find(LeaseId id, absl::string_view tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Lease> Remove(LeaseId id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  template <typename Predicate>
  void EndIf(Predicate ends);

  const Clock& clock_;
  FairLimiter limiter_;
  FairLimiter chunks_;

  mutable Mutex mutex_{LockRank::kCacheTable};
  absl::flat_hash_map<LeaseId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  // No lease expires before this.
  absl::Time next_expiry_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
  Shards<absl::flat_hash_map<RequestKey, Request>> requests_ ABSL_GUARDED_BY(mutex_);
  std::deque<RequestKey> requests_by_age_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
