// The purges that a daemon knows of. It is a plain value, and docs/formats.md has its stored form.
//
// Each run of a daemon counts its own purges of each scope, and a merge keeps the higher of two
// counts. A chunk is live only if it was stored under exactly the purges that now cover it. So
// ledgers may be merged in any order, no clock plays a part, and purges on two daemons that know
// nothing of each other both hold.
//
// A full ledger begins a new era, which purges everything and forgets the era before the last.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/arena/origin.h"

namespace kvloft {

// 0 stands for any, so the default scope is everything.
struct PurgeScope {
  NameTag tenant = 0;
  NameTag name = 0;
};

class PurgeLedger {
 public:
  static constexpr size_t kEntriesPerEra = 8192;
  // Past this, a tenant's purge of one more name purges the whole tenant. So no tenant can fill an
  // era, which would cost the others their chunks.
  static constexpr size_t kEntriesPerTenant = 1024;
  // No stored form is longer.
  static constexpr size_t kMaxStoredBytes = 64 + 4 * kEntriesPerEra * 32;

  // DataLoss if it is damaged, InvalidArgument if it is of another format version.
  static absl::StatusOr<PurgeLedger> Parse(absl::string_view stored);
  // Equal ledgers give equal bytes.
  std::string Serialize() const;

  // `run` is a random number that one run of one daemon uses for all of its purges.
  void Add(PurgeScope scope, uint64_t run);
  // False if `other` had nothing new.
  bool Merge(const PurgeLedger& other);

  bool empty() const { return era_ == 0 && counts_.empty(); }
  // For a chunk that is stored now.
  Generation GenerationOf(NameTag tenant, NameTag name) const;
  // Never kExpired.
  Verdict Judge(const Origin& origin) const;

  friend bool operator==(const PurgeLedger& a, const PurgeLedger& b) {
    return a.era_ == b.era_ && a.counts_ == b.counts_;
  }

 private:
  // Era, tenant, name and run.
  using EntryKey = std::tuple<uint32_t, NameTag, NameTag, uint64_t>;

  size_t CountEntries(const EntryKey& from, const EntryKey& to) const;
  void Settle();

  uint32_t era_ = 0;
  std::map<EntryKey, uint32_t> counts_;
  // Follows from the above: the purges and the digest of each scope.
  absl::flat_hash_map<std::pair<NameTag, NameTag>, Generation> sums_;
};

}  // namespace kvloft
