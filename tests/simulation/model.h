// What the cache may serve, and what it must. The model knows nothing of tiers or eviction: only
// what was stored, purged and drained when, and what has gone wrong with the machine.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "server/cache/model/requests.h"
#include "server/core/purge_ledger.h"

namespace kvloft::simulation {

inline constexpr uint32_t kTenants = 2;
inline constexpr uint32_t kModels = 2;
inline constexpr uint32_t kConversations = 3;
inline constexpr uint32_t kMaxChunks = 5;

// A namespace. All tenants use the same names and the same keys.
struct Space {
  uint32_t tenant = 0;
  uint32_t model = 0;

  std::string tenant_name() const { return "tenant" + std::to_string(tenant); }
  std::string model_name() const { return "model" + std::to_string(model); }
  friend auto operator<=>(const Space&, const Space&) = default;
};

struct ChunkName {
  Space space;
  uint32_t group = 0;
  uint32_t key = 0;

  friend auto operator<=>(const ChunkName&, const ChunkName&) = default;
};

// Some conversations begin alike.
uint32_t KeyNumber(uint32_t conversation, uint32_t position);
Key KeyOf(uint64_t number);
std::vector<Key> KeysOf(uint32_t conversation, uint32_t chunks = kMaxChunks);

// Each store writes bytes of its own, and each word says which store and place it belongs to.
using Version = uint16_t;
Version VersionOf(uint64_t word);
void Fill(const ChunkName& chunk, Version version, absl::Span<uint64_t> words);
// The words must be exactly those that one of the first `stores` versions has for the chunk.
Version CheckWords(const ChunkName& chunk, absl::Span<const uint64_t> words, size_t stores);
// Visits the version of each piece of a chunk that lies among the words.
void FindVersions(absl::Span<const uint64_t> words, absl::FunctionRef<void(Version)> visit);

struct Scope {
  std::optional<uint32_t> tenant;
  std::optional<uint32_t> model;

  static Scope Random();
  bool Covers(const Space& space) const;
  PurgeScope Tags() const;
  std::string Describe() const;
};

using Ttls = std::array<absl::Duration, kTenants>;

struct Moment {
  uint64_t order = 0;
  absl::Time wall;
  uint64_t clock_jumps = 0;
};

class Model {
 public:
  Moment Now();
  void NoteClockJump();
  // Bytes or records may have been lost or changed, on any tier.
  void NoteDamage();
  void NoteEndOfProcess();
  bool damaged() const { return damaged_; }

  Version BeginStore(const Space& space);
  // The cache has been called, so a purge that begins now must cover the store.
  void NoteStoreBegun(Version version);
  // To the cache, a slice that comes after its store has timed out begins another.
  void NoteStoreRenewed(Version version);
  size_t BeginPurge(const Scope& scope);
  void EndPurge(size_t purge, bool succeeded);

  // Whether a purge, the TTL or a clock jump may have ended what the cache held at `moment`.
  bool MayHaveEnded(const Space& space, const Moment& moment) const;

  // The chunk was on a tier that evicts nothing at `moment`, so every later lookup must find it.
  void Promise(const ChunkName& chunk, const Moment& moment);
  bool Promised(const ChunkName& chunk) const { return promised_.contains(chunk); }

  // The chunk's words must be those of one store of it that was live at the lookup and the load.
  void CheckServed(const ChunkName& chunk, absl::Span<const uint64_t> words, const Moment& lookup,
                   const Moment& load) const;
  // The file must hold nothing that a purge has covered.
  void CheckErased(const std::string& path) const;

  Ttls ttl = {absl::InfiniteDuration(), absl::InfiniteDuration()};

 private:
  static constexpr uint64_t kNotYet = UINT64_MAX;

  struct Store {
    Space space;
    uint64_t begun = kNotYet;
    absl::Time stamped_by = absl::InfiniteFuture();
    uint64_t purged = kNotYet;
  };

  struct Purge {
    Scope scope;
    uint64_t begun = 0;
    uint64_t ended = kNotYet;
  };

  uint64_t order_ = 0;
  uint64_t clock_jumps_ = 0;
  bool damaged_ = false;
  std::vector<Store> stores_;  // By version.
  std::vector<Purge> purges_;
  std::set<ChunkName> promised_;
};

}  // namespace kvloft::simulation
