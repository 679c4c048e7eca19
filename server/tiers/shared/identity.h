// A shared tier's identity as a place (server/core/place_list.h), and the translation of origins
// between the tier's purge ledger and the pool's. Any thread may call it.
//
// A tier is *identified* once its ids and ledgers have been read, and *met* once the daemon's list
// of places has it. Until then a purge may be waiting for it, so it neither serves nor takes
// chunks.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/types/span.h"
#include "common/mutex.h"
#include "server/core/retention_rules.h"
#include "server/tiers/shared/catalog.h"
#include "server/tiers/shared/format.h"

namespace kvloft {

class Identity {
 public:
  // `report` has the tier's location and volume.
  Identity(Catalog& catalog, PlaceReport report) : catalog_(catalog), report_(std::move(report)) {}

  // Takes the tier's ids from a listing of the journal. The catalog must already have the purges of
  // every ledger in that listing.
  void Identify(absl::Span<const JournalName> journal);
  PlaceReport Report() const;

  // Takes the pool's rules, and passes them to the catalog with this place's ledger.
  void SetRules(const RetentionRules& rules);
  bool met() const { return met_; }
  // The id by which this daemon knows the tier, unless that is only derived from its location.
  std::optional<PlaceId> id() const;

  Origin FromPool(const Origin& origin) const;
  Origin ToPool(const Origin& origin) const;

 private:
  PlaceReport ReportLocked() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Catalog& catalog_;
  std::atomic<bool> met_ = false;
  mutable Mutex mutex_{LockRank::kTier};  // Before the catalog's.
  PlaceReport report_ ABSL_GUARDED_BY(mutex_);
  bool identified_ ABSL_GUARDED_BY(mutex_) = false;
  std::optional<PlaceId> id_ ABSL_GUARDED_BY(mutex_);
  // The catalog's rules cannot translate origins, because they may have purges that the pool's
  // ledger still lacks.
  RetentionRules rules_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
