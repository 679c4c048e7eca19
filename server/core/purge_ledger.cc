#include "server/core/purge_ledger.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <iterator>

#include "common/status.h"
#include "server/core/packed.h"

namespace kvloft {
namespace {

constexpr uint32_t kVersion = 1;
constexpr std::array<char, 8> kLedgerMagic = {'K', 'V', 'L', 'O', 'F', 'T', 'P', 'L'};
// Far more than are ever begun. It keeps the era from wrapping around.
constexpr uint32_t kMaxEra = UINT32_MAX / 2;

// The entries follow, and then a check of all that lies before it.
struct StoredHeader {
  std::array<char, 8> magic = kLedgerMagic;
  uint32_t version = kVersion;
  uint32_t era = 0;
};

struct StoredEntry {
  NameTag tenant = 0;
  NameTag name = 0;
  uint64_t run = 0;
  uint32_t era = 0;
  uint32_t count = 0;
};
static_assert(sizeof(StoredHeader) == 16 && sizeof(StoredEntry) == 32);

// A run counts anew in each era, and places may be in different eras. So an entry holds its run
// mixed with its era, and the run that this gives back names the purge in any ledger.
uint64_t MixedWithEra(uint64_t run, uint32_t era) { return run ^ (era * 0x9e3779b97f4a7c15); }

StoredEntry Stored(const auto& key, uint32_t count) {
  const auto& [era, tenant, name, run] = key;
  return {tenant, name, run, era, count};
}

void AddTo(Generation& sum, uint32_t purges, uint32_t digest) {
  sum.purges += std::min(purges, UINT32_MAX - sum.purges);
  sum.digest += digest;
}

}  // namespace

absl::StatusOr<PurgeLedger> PurgeLedger::Parse(absl::string_view stored) {
  absl::Status damaged = absl::DataLossError("the list of purges is damaged");
  absl::string_view body = stored;
  StoredHeader header;
  if (!UnpackChecksum(body) || !UnpackFields(body, header)) {
    return damaged;
  }
  if (header.magic != kLedgerMagic) return damaged;
  if (header.version != kVersion) {
    return InvalidArgument("the list of purges has format version ", header.version,
                           " and this kvloft reads version ", kVersion, "; upgrade kvloft");
  }
  if (body.size() % sizeof(StoredEntry) != 0 || body.size() > kMaxEntries * sizeof(StoredEntry) ||
      header.era > kMaxEra) {
    return damaged;
  }
  PurgeLedger ledger;
  ledger.era_ = header.era;
  for (StoredEntry entry; UnpackFields(body, entry);) {
    if (entry.era > header.era || entry.count == 0) return damaged;
    ledger.counts_[{entry.era, entry.tenant, entry.name, entry.run}] = entry.count;
  }
  ledger.Settle();
  return ledger;
}

std::string PurgeLedger::Serialize() const {
  std::string bytes;
  PackFields(bytes, StoredHeader{.era = era_});
  for (const auto& [key, count] : counts_) PackFields(bytes, Stored(key, count));
  PackChecksum(bytes);
  return bytes;
}

absl::Status PurgeLedger::CheckRoomFor(const PurgeRecord& purge) const {
  const auto [tenant, name] = purge.scope;
  if (purge.scope.everything() || counts_.contains(KeyOf(purge, era_))) return absl::OkStatus();
  if (CountEntries(0, UINT64_MAX) >= kEntriesPerEra) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "nothing was purged: the list of purges is at its limit of ", kEntriesPerEra,
        "; an admin's 'kvloft purge --all' erases every chunk, and makes room in the list"));
  }
  if (tenant != 0 && name != 0 && CountEntries(tenant, tenant) >= kEntriesPerTenant) {
    return absl::ResourceExhaustedError(
        absl::StrCat("nothing was purged: the tenant is at its limit of ", kEntriesPerTenant,
                     " purged names; purge the whole tenant, or have an admin make room with ",
                     "'kvloft purge --all', which erases every chunk"));
  }
  return absl::OkStatus();
}

bool PurgeLedger::Has(const PurgeRecord& purge) const {
  const auto has_in = [&](uint32_t era) {
    const auto found = counts_.find(KeyOf(purge, era));
    return found != counts_.end() && found->second >= purge.count;
  };
  return has_in(era_) || (era_ > 0 && has_in(era_ - 1));
}

std::vector<PurgeRecord> PurgeLedger::NewPurgesIn(const PurgeLedger& other) const {
  std::vector<PurgeRecord> news;
  if (*this == other) return news;
  bool era_is_explained = other.era_ <= era_;
  for (const auto& [key, count] : other.counts_) {
    const auto& [era, tenant, name, run] = key;
    const PurgeRecord purge{{tenant, name}, MixedWithEra(run, era), count};
    era_is_explained = era_is_explained || (era == other.era_ && purge.scope.everything());
    if (era + 1 >= era_ && !Has(purge)) news.push_back(purge);
  }
  // An era that began because a merge overflowed has ended every chunk, and has no entry for that.
  if (!era_is_explained) news.push_back({.run = other.era_});
  return news;
}

void PurgeLedger::Add(absl::Span<const PurgeRecord> purges) {
  const auto ends_all = [&](const PurgeRecord& purge) {
    return purge.scope.everything() && !Has(purge);
  };
  // Below this length neither limit is near.
  const bool compacts =
      std::ranges::any_of(purges, ends_all) && CountEntries(0, UINT64_MAX) >= kEntriesPerTenant;
  if (compacts) ++era_;
  for (const PurgeRecord& purge : purges) {
    if (!Has(purge)) counts_[KeyOf(purge, era_)] = purge.count;
  }
  Settle();
}

bool PurgeLedger::Merge(const PurgeLedger& other) {
  bool changed = other.era_ > era_;
  era_ = std::max(era_, other.era_);
  for (const auto& [key, count] : other.counts_) {
    if (std::get<0>(key) + 1 < era_) continue;
    uint32_t& mine = counts_[key];
    changed = changed || count > mine;
    mine = std::max(mine, count);
  }
  if (changed) Settle();
  return changed;
}

Generation PurgeLedger::GenerationOf(NameTag tenant, NameTag name) const {
  Generation generation{.era = era_};
  if (sums_.empty()) return generation;
  for (const NameTag scope_tenant : {NameTag{0}, tenant}) {
    for (const NameTag scope_name : {NameTag{0}, name}) {
      const auto sum = sums_.find({scope_tenant, scope_name});
      if (sum != sums_.end()) AddTo(generation, sum->second.purges, sum->second.digest);
    }
  }
  return generation;
}

Liveness PurgeLedger::Judge(const Origin& origin) const {
  const Generation& then = origin.generation;
  const Generation now = GenerationOf(origin.tenant, origin.name);
  if (then == now) return Liveness::kLive;
  // Fewer purges than are known here means that one of these came after the store.
  const bool older = std::tie(then.era, then.purges) < std::tie(now.era, now.purges);
  return older ? Liveness::kPurged : Liveness::kAhead;
}

PurgeLedger::EntryKey PurgeLedger::KeyOf(const PurgeRecord& purge, uint32_t era) {
  return {era, purge.scope.tenant, purge.scope.name, MixedWithEra(purge.run, era)};
}

// Counts the entries of the present era.
size_t PurgeLedger::CountEntries(NameTag first_tenant, NameTag last_tenant) const {
  return std::distance(counts_.lower_bound({era_, first_tenant, 0, 0}),
                       counts_.upper_bound({era_, last_tenant, UINT64_MAX, UINT64_MAX}));
}

void PurgeLedger::Settle() {
  if (era_ > 0) counts_.erase(counts_.begin(), counts_.lower_bound({era_ - 1, 0, 0, 0}));
  if (counts_.size() > kMaxEntries) {
    era_ += 2;
    counts_.clear();
  }
  sums_.clear();
  version_ = uint64_t{era_} << 32;
  for (const auto& [key, count] : counts_) {
    const StoredEntry entry = Stored(key, count);
    version_ += count;
    AddTo(sums_[{entry.tenant, entry.name}], count,
          static_cast<uint32_t>(XXH3_64bits(&entry, sizeof entry)));
  }
}

}  // namespace kvloft
