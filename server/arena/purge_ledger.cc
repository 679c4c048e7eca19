#include "server/arena/purge_ledger.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <iterator>

#include "common/status.h"

namespace kvloft {
namespace {

constexpr uint32_t kVersion = 1;
constexpr std::array<char, 8> kLedgerMagic = {'K', 'V', 'L', 'O', 'F', 'T', 'P', 'L'};
// Two eras, and as much again that other daemons added to them meanwhile.
constexpr size_t kMaxEntries = 4 * PurgeLedger::kEntriesPerEra;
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

template <typename Stored>
void Append(const Stored& stored, std::string& bytes) {
  bytes.append(reinterpret_cast<const char*>(&stored), sizeof stored);
}

template <typename Stored>
Stored Consume(absl::string_view& bytes) {
  Stored stored{};
  std::memcpy(&stored, bytes.data(), sizeof stored);
  bytes.remove_prefix(sizeof stored);
  return stored;
}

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
  if (stored.size() < sizeof(StoredHeader) + sizeof(uint64_t)) return damaged;
  absl::string_view body = stored.substr(0, stored.size() - sizeof(uint64_t));
  stored.remove_prefix(body.size());
  if (Consume<uint64_t>(stored) != XXH3_64bits(body.data(), body.size())) return damaged;
  const auto header = Consume<StoredHeader>(body);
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
  while (!body.empty()) {
    const auto entry = Consume<StoredEntry>(body);
    if (entry.era > header.era || entry.count == 0) return damaged;
    ledger.counts_[{entry.era, entry.tenant, entry.name, entry.run}] = entry.count;
  }
  ledger.Settle();
  return ledger;
}

std::string PurgeLedger::Serialize() const {
  std::string bytes;
  Append(StoredHeader{.era = era_}, bytes);
  for (const auto& [key, count] : counts_) Append(Stored(key, count), bytes);
  Append(uint64_t{XXH3_64bits(bytes.data(), bytes.size())}, bytes);
  return bytes;
}

void PurgeLedger::Add(PurgeScope scope, uint64_t run) {
  const auto key = [&] { return EntryKey(era_, scope.tenant, scope.name, run); };
  if (scope.tenant != 0 && !counts_.contains(key()) &&
      CountEntries({era_, scope.tenant, 0, 0}, {era_, scope.tenant, UINT64_MAX, UINT64_MAX}) >=
          kEntriesPerTenant) {
    scope.name = 0;
  }
  if (!counts_.contains(key()) &&
      CountEntries({era_, 0, 0, 0}, {era_ + 1, 0, 0, 0}) >= kEntriesPerEra) {
    ++era_;
    scope = {};  // Of two daemons that begin this era, each must purge what the other stored in it.
  }
  while (counts_[key()] == UINT32_MAX) ++run;  // Only another daemon's list can bring that.
  ++counts_[key()];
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

Verdict PurgeLedger::Judge(const Origin& origin) const {
  const Generation& then = origin.generation;
  const Generation now = GenerationOf(origin.tenant, origin.name);
  if (then == now) return Verdict::kLive;
  // Fewer purges than are known here means that one of these came after the store.
  const bool older = std::tie(then.era, then.purges) < std::tie(now.era, now.purges);
  return older ? Verdict::kPurged : Verdict::kAhead;
}

size_t PurgeLedger::CountEntries(const EntryKey& from, const EntryKey& to) const {
  return std::distance(counts_.lower_bound(from), counts_.upper_bound(to));
}

void PurgeLedger::Settle() {
  if (era_ > 0) counts_.erase(counts_.begin(), counts_.lower_bound({era_ - 1, 0, 0, 0}));
  if (counts_.size() > kMaxEntries) {
    era_ += 2;
    counts_.clear();
  }
  sums_.clear();
  for (const auto& [key, count] : counts_) {
    const StoredEntry entry = Stored(key, count);
    AddTo(sums_[{entry.tenant, entry.name}], count,
          static_cast<uint32_t>(XXH3_64bits(&entry, sizeof entry)));
  }
}

}  // namespace kvloft
