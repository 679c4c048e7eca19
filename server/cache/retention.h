// Keeps the pool and every tier under one ledger of purges, the TTL and the quotas, and has them
// scrubbed until each has caught up. Any thread may call it; under a lock, only those calls that
// are const.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/arena/rules.h"
#include "server/cache/stats.h"
#include "server/tiers/retention_config.h"
#include "server/tiers/tier.h"

namespace kvloft {

class Calendar;
class Pool;

class Retention {
 public:
  // Merges the purges that the tiers have found, and gives each tier its rules. `wall` is the time
  // of day, or null for the system's.
  Retention(Pool& pool, const std::vector<Tier*>& tiers, const Clock& clock,
            const RetentionConfig& config, std::shared_ptr<const Clock> wall);

  // For a chunk that is stored now.
  Origin Stamp(NameTag tenant, NameTag name) const;
  Verdict Judge(const Origin& origin) const;
  bool Purged(const Origin& origin) const;
  // Until the chunk expires, which may be never.
  absl::Duration LifeLeft(const Origin& origin) const;
  // Above 0, and rises whenever Purged may have a new answer. It takes no lock.
  uint64_t ledger_changes() const { return ledger_changes_; }
  std::shared_ptr<const PurgeLedger> purges() const;
  // Whether some tier is erasing what a purge covers.
  bool Purging() const;
  // Whether a store that began then and waits for its client has kept a purge waiting long enough.
  bool HoldsUpPurge(absl::Time began) const;
  bool has_tenants() const { return !tenant_names_.empty(); }
  double ShareOf(size_t level, NameTag tenant) const {
    return targets_[level].rules.Of(tenant).share;
  }
  // Adds to what the tier has said of itself. Level 0 is the pool.
  void Report(size_t level, TierStats& stats) const;

  // No tier serves the scope's chunks once it returns. The number is for Await.
  uint64_t Purge(PurgeScope scope);
  // Takes over another daemon's purges.
  void Learn(const PurgeLedger& purges);
  // Waits at most `timeout`, and returns whether every tier has scrubbed or failed to since then.
  bool Await(uint64_t purge, absl::Duration timeout);
  // Names the tiers that have not erased what the purge covers.
  absl::Status Outcome(uint64_t purge) const;

  // Learns from the tiers, and starts the scrubs that are due.
  void Tick();

 private:
  struct Target {
    std::string name;
    Rules rules;  // Apart from its purges.
  };
  // Of one tier. The numbers are those of purges.
  struct Progress {
    bool running = false;
    uint64_t tried = 0;
    uint64_t done = 0;
    absl::Status error;
    absl::Time began;
  };
  // A tier that hangs may end its scrub after the cache has gone.
  struct Scrubs {
    // True for an error that follows a success.
    bool End(size_t level, uint64_t purge, const absl::Status& status);

    Mutex mutex;
    CondVar ended;
    std::vector<Progress> levels ABSL_GUARDED_BY(mutex);
    uint64_t latest ABSL_GUARDED_BY(mutex) = 0;
  };

  bool IsNew(size_t tier, const std::shared_ptr<const PurgeLedger>& found);
  uint64_t Apply(PurgeLedger purges) ABSL_EXCLUSIVE_LOCKS_REQUIRED(change_mutex_);
  void StartScrubs();
  std::optional<uint64_t> BeginScrub(size_t level, absl::Time now);

  Pool& pool_;
  const std::vector<Tier*> tiers_;
  const Clock& clock_;
  const uint64_t run_;
  const std::shared_ptr<Calendar> calendar_;
  const absl::Duration sweep_interval_;
  // These two never change.
  std::vector<std::string> tenant_names_;
  std::vector<Target> targets_;  // By level.
  const std::shared_ptr<Scrubs> scrubs_ = std::make_shared<Scrubs>();

  // Held while the tiers are told of a change, so that they learn the changes in order.
  Mutex change_mutex_;
  std::vector<std::shared_ptr<const PurgeLedger>> found_ ABSL_GUARDED_BY(change_mutex_);

  mutable Mutex mutex_;
  Rules rules_ ABSL_GUARDED_BY(mutex_);
  std::atomic<uint64_t> ledger_changes_ = 0;
};

}  // namespace kvloft
