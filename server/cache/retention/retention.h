// Purges, the TTL and quotas. It gives the pool and every tier these rules, and has each erase what
// they rule out. server/core/place_list.h tells how far a purge reaches.
//
// One purge, from end to end:
//
// 1. Purge adds a record to the ledger of every place that the daemon has met (PlaceTracker).
// 2. Publish hands the new rules to the pool and each tier, which from then on treat the chunks as
//    absent. Work in flight needs no stopping, since no tier publishes a chunk that is ruled out.
// 3. Tick calls EraseDead on each level, which makes the ledger durable and erases the bytes on the
//    level's own thread. Peers are told in their next heartbeat.
// 4. Cache::Purge waits for that with Await, and Outcome names whatever has not succeeded. A level
//    that has failed is tried again at later ticks.
//
// Any thread may call it. With a lock held, call only the const methods other than Outcome and
// Absent.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/cache/model/stats.h"
#include "server/cache/retention/erase_progress.h"
#include "server/cache/retention/place_tracker.h"
#include "server/cache/retention/purge_log.h"
#include "server/core/retention_config.h"
#include "server/core/retention_rules.h"
#include "server/tiers/tier.h"

namespace kvloft {

class TierStack;

class Retention {
 public:
  // `wall` is the time of day, or null for the system's.
  Retention(const TierStack& tiers, const Clock& clock, const RetentionConfig& config,
            std::shared_ptr<const Clock> wall);

  // The origin of a chunk that is stored now. All origins here count purges by the pool's ledger.
  Origin NewOrigin(NameTag tenant, NameTag name) const;
  Liveness Judge(const Origin& origin) const;
  bool Purged(const Origin& origin) const;
  // Until the chunk expires, which may be never.
  absl::Duration LifeLeft(const Origin& origin) const;
  // Translates an origin to the peers' ledger, for a peer that reads the chunk.
  Origin ForPeers(const Origin& origin) const;
  // Above 0, and rises whenever Purged may have a new answer. It takes no lock.
  uint64_t ledger_changes() const { return ledger_changes_; }
  // Whether some tier is erasing what a purge covers.
  bool Purging() const;
  // Whether a store that began then and waits for its client has kept a purge waiting long enough.
  bool HoldsUpPurge(absl::Time began) const;
  bool has_tenants() const { return !config_.tenants.empty(); }
  double ShareOf(size_t level, NameTag tenant) const;
  // Adds the quotas and pending purges to what the tier has reported. Level 0 is the pool.
  void Report(size_t level, TierStats& stats) const;
  std::vector<AbsentPlace> Absent() const;
  // Whether the pool or a drive has yet to store what the daemon knows of its places.
  bool StoringPlaces() const;

  // Lets the log call a tenant or a namespace by its name.
  void RecordName(absl::string_view name) { log_.RecordName(name); }
  // No tier serves the scope's chunks once it returns. The number is for Await. ResourceExhausted
  // if a ledger is at its limit.
  absl::StatusOr<uint64_t> Purge(PurgeScope scope, absl::string_view caller);
  // Waits at most `timeout`, and returns whether every tier has erased, or failed to, since that
  // purge.
  bool Await(uint64_t purge, absl::Duration timeout);
  // Names the tiers that have not erased what the purge covers, and the places that are away.
  absl::Status Outcome(uint64_t purge) const;
  absl::Status Retire(const std::string& location);
  // Takes in a peer's heartbeat, and returns the list from which to answer it.
  std::shared_ptr<const PlaceList> MergeFromPeer(const PeerPurges& told, absl::string_view peer);

  // Reads what the tiers have found out about their places, and starts the erase passes that are
  // due.
  void Tick();

 private:
  PlaceTracker::Reports ReadReports() const;
  PurgeLog::Counts CountPurged() const;
  // These two return whether the tiers need new rules.
  bool FollowReports() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  bool FollowCapacities() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  void LogNews(const PurgeLedger& known, absl::string_view source)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  uint64_t Publish() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  void StartErasing() ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);

  const TierStack& tiers_;
  const Clock& clock_;
  const RetentionConfig config_;
  const std::shared_ptr<TtlClock> ttl_clock_;
  const std::shared_ptr<EraseProgress> erase_progress_;
  std::vector<std::string> names_;  // By level. They never change.

  // Held while the tiers are told of a change, so that they learn the changes in order. It comes
  // before the tiers' locks and mutex_.
  mutable Mutex change_mutex_{LockRank::kRetentionChange};
  PlaceTracker places_ ABSL_GUARDED_BY(change_mutex_);
  PurgeLog log_;  // Under change_mutex_, apart from its names.
  uint64_t latest_change_ ABSL_GUARDED_BY(change_mutex_) = 0;
  uint64_t logged_change_ ABSL_GUARDED_BY(change_mutex_) = 0;  // Logged once erased.
  std::shared_ptr<const PlaceList> published_ ABSL_GUARDED_BY(change_mutex_);

  mutable Mutex mutex_{LockRank::kRetention};
  std::vector<RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);  // By level.
  RetentionRules peer_rules_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> ledger_changes_ = 0;
};

}  // namespace kvloft
