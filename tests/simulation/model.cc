#include "tests/simulation/model.h"

#include <algorithm>
#include <cstring>

#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/machine/scheduler.h"
#include "tests/simulation/machine/storage.h"
#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

constexpr uint64_t kMark = 0xc0de;

uint64_t FirstWord(const ChunkName& chunk, Version version) {
  return kMark << 48 | uint64_t{version} << 32 | chunk.key << 24 | chunk.group << 20;
}

bool IsMarked(uint64_t word) { return word >> 48 == kMark; }

std::string Describe(const ChunkName& chunk) {
  return absl::StrCat("key ", chunk.key, " of group ", chunk.group, " of ",
                      chunk.space.model_name(), " of ", chunk.space.tenant_name());
}

}  // namespace

uint32_t KeyNumber(uint32_t conversation, uint32_t position) {
  return (position < 2 ? conversation % 2 : conversation) * kMaxChunks + position;
}

Key KeyOf(uint64_t number) {
  const std::array<uint64_t, 2> words = {number, Mix(number)};
  Key key;
  std::memcpy(key.bytes.data(), words.data(), kIdBytes);
  return key;
}

std::vector<Key> KeysOf(uint32_t conversation, uint32_t chunks) {
  std::vector<Key> keys(chunks);
  for (uint32_t position = 0; position < chunks; ++position) {
    keys[position] = KeyOf(KeyNumber(conversation, position));
  }
  return keys;
}

Version VersionOf(uint64_t word) { return word >> 32; }

void Fill(const ChunkName& chunk, Version version, absl::Span<uint64_t> words) {
  uint64_t next = FirstWord(chunk, version);
  for (uint64_t& word : words) word = next++;
}

Version CheckWords(const ChunkName& chunk, absl::Span<const uint64_t> words, size_t stores) {
  const Version version = VersionOf(words.front());
  const uint64_t first = FirstWord(chunk, version);
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i] == first + i && version < stores) continue;
    Violation("wrong bytes in ", Describe(chunk), ": word ", i, " is ", absl::Hex(words[i]),
              " and not ", absl::Hex(first + i));
  }
  return version;
}

void FindVersions(absl::Span<const uint64_t> words, absl::FunctionRef<void(Version)> visit) {
  // A flipped bit may turn one word into another store's, but not two in a row.
  for (size_t i = 0; i + 1 < words.size(); i += 16) {
    if (IsMarked(words[i]) && words[i + 1] == words[i] + 1) visit(VersionOf(words[i]));
  }
}

Scope Scope::Random() {
  Scope scope;
  if (dice.OneIn(2)) scope.tenant = dice.Below(kTenants);
  if (dice.OneIn(2)) scope.model = dice.OneIn(3);
  return scope;
}

PurgeScope Scope::Tags() const {
  return {tenant ? TagOf(Space{.tenant = *tenant}.tenant_name()) : 0,
          model ? TagOf(Space{.model = *model}.model_name()) : 0};
}

std::string Scope::Describe() const {
  return absl::StrCat(tenant ? Space{.tenant = *tenant}.tenant_name() : "any tenant", ", ",
                      model ? Space{.model = *model}.model_name() : "any model");
}

bool Scope::Covers(const Space& space) const {
  return tenant.value_or(space.tenant) == space.tenant &&
         model.value_or(space.model) == space.model;
}

Moment Model::Now() { return {++order_, WallTime(), clock_jumps_}; }

void Model::NoteClockJump() {
  ++clock_jumps_;
  Note(kClockJumps);
}

void Model::NoteDamage() {
  damaged_ = true;
  promised_.clear();
}

void Model::NoteEndOfProcess() {
  for (size_t version = 0; version < stores_.size(); ++version) {
    if (stores_[version].begun == kNotYet) NoteStoreBegun(version);
  }
  for (Purge& purge : purges_) purge.ended = std::min(purge.ended, ++order_);
}

Version Model::BeginStore(const Space& space) {
  Note(kStores);
  stores_.push_back({space});
  return stores_.size() - 1;
}

void Model::NoteStoreBegun(Version version) {
  Store& store = stores_[version];
  store.begun = ++order_;
  store.stamped_by = LatestWallTime();
}

void Model::NoteStoreRenewed(Version version) { stores_[version] = {stores_[version].space}; }

size_t Model::BeginPurge(const Scope& scope) {
  std::erase_if(promised_, [&](const ChunkName& chunk) { return scope.Covers(chunk.space); });
  purges_.push_back({scope, ++order_});
  return purges_.size() - 1;
}

void Model::EndPurge(size_t purge, bool succeeded) {
  Purge& ended = purges_[purge];
  ended.ended = ++order_;
  if (!succeeded) return;
  Note(kPurges);
  for (Store& store : stores_) {
    if (!ended.scope.Covers(store.space) || store.begun > ended.begun) continue;
    store.purged = std::min(store.purged, ended.ended);
  }
}

bool Model::MayHaveEnded(const Space& space, const Moment& moment) const {
  return ttl[space.tenant] != absl::InfiniteDuration() || moment.clock_jumps != clock_jumps_ ||
         std::ranges::any_of(purges_, [&](const Purge& purge) {
           return purge.scope.Covers(space) && purge.ended > moment.order;
         });
}

void Model::Promise(const ChunkName& chunk, const Moment& moment) {
  if (!damaged_ && !MayHaveEnded(chunk.space, moment)) promised_.insert(chunk);
}

void Model::CheckServed(const ChunkName& chunk, absl::Span<const uint64_t> words,
                        const Moment& lookup, const Moment& load) const {
  const Version version = CheckWords(chunk, words, stores_.size());
  const Store& store = stores_[version];
  if (store.space != chunk.space) Violation("foreign bytes were served as ", Describe(chunk));
  if (store.purged < load.order) {
    Violation("a purged chunk was served: ", Describe(chunk), ", of store ", version);
  }
  if (lookup.clock_jumps == clock_jumps_ &&
      lookup.wall - store.stamped_by >= ttl[chunk.space.tenant]) {
    Violation("an expired chunk was served: ", Describe(chunk), ", of store ", version);
  }
}

void Model::CheckErased(const std::string& path) const {
  Scan(path, [&](absl::Span<const uint64_t> words) {
    FindVersions(words, [&](Version version) {
      if (version >= stores_.size() || stores_[version].purged == kNotYet) return;
      Violation("purged bytes are left in ", path, ", of store ", version);
    });
  });
}

}  // namespace kvloft::simulation
