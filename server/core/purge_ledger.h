// The purges that apply to one place, such as a drive or a shared tier. It is a plain value, and
// docs/internals/formats.md has its stored form.
//
// It is a grow-only counter (a CRDT) for each scope: each run of a daemon counts its own purges,
// and a merge keeps the higher of two counts. A chunk is live only if it was stored under exactly
// the purges that now cover it. So ledgers may be merged in any order, no clock plays a part, and
// purges on two daemons that know nothing of each other both hold.
//
// An entry cannot be dropped while chunks depend on it. A purge of everything leaves none that do,
// so it compacts a long ledger: it begins a new era, which forgets the era before the last.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "server/core/origin.h"

namespace kvloft {

// 0 stands for any, so the default scope is everything.
struct PurgeScope {
  bool everything() const { return tenant == 0 && name == 0; }
  friend auto operator<=>(const PurgeScope&, const PurgeScope&) = default;

  NameTag tenant = 0;
  NameTag name = 0;
};

// Names one purge, the same in every ledger. It stands for the earlier ones of its run and scope
// too.
struct PurgeRecord {
  PurgeScope scope;
  uint64_t run = 0;    // A random number that one run of one daemon uses for all of its purges.
  uint32_t count = 1;  // Of that run's purges of the scope.
};

class PurgeLedger {
 public:
  static constexpr size_t kEntriesPerEra = 12288;
  // So that one tenant's purges of names cannot use up the ledger for the others.
  static constexpr size_t kEntriesPerTenant = 4096;
  // Two eras, and what daemons that could not reach each other have added beyond the limit.
  static constexpr size_t kMaxEntries = 32768;
  // No stored form is longer.
  static constexpr size_t kMaxStoredBytes = 64 + kMaxEntries * 32;

  // DataLoss if it is damaged, InvalidArgument if it is of another format version.
  static absl::StatusOr<PurgeLedger> Parse(absl::string_view stored);
  // Equal ledgers give equal bytes.
  std::string Serialize() const;

  // ResourceExhausted if a new purge would pass a limit. One of everything never does.
  absl::Status CheckRoomFor(const PurgeRecord& purge) const;
  bool Has(const PurgeRecord& purge) const;
  // The purges that `other` has and this one lacks.
  std::vector<PurgeRecord> NewPurgesIn(const PurgeLedger& other) const;
  // Adds those that it lacks. They may come from any place's ledger.
  void Add(absl::Span<const PurgeRecord> purges);
  // Merges another reading of the same place's ledger. False if `other` had nothing new.
  bool Merge(const PurgeLedger& other);

  bool empty() const { return era_ == 0 && counts_.empty(); }
  // 0 if it is empty, and rises with every purge.
  uint64_t version() const { return version_; }
  // For a chunk that is stored now.
  Generation GenerationOf(NameTag tenant, NameTag name) const;
  // Never kExpired.
  Liveness Judge(const Origin& origin) const;

  friend bool operator==(const PurgeLedger& a, const PurgeLedger& b) {
    return &a == &b || (a.version_ == b.version_ && a.era_ == b.era_ && a.counts_ == b.counts_);
  }

 private:
  // Era, tenant, name and run.
  using EntryKey = std::tuple<uint32_t, NameTag, NameTag, uint64_t>;

  static EntryKey KeyOf(const PurgeRecord& purge, uint32_t era);
  size_t CountEntries(NameTag first_tenant, NameTag last_tenant) const;
  void Settle();

  uint32_t era_ = 0;
  std::map<EntryKey, uint32_t> counts_;
  // These follow from the above. The sums are the purges and the digest of each scope.
  uint64_t version_ = 0;
  absl::flat_hash_map<std::pair<NameTag, NameTag>, Generation> sums_;
};

}  // namespace kvloft
