// The namespaces that clients have opened. Any thread may call it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "server/cache/events/event_stream.h"
#include "server/cache/requests.h"
#include "server/cache/tiering/hierarchy.h"
#include "server/core/chunk.h"

namespace kvloft {

inline constexpr size_t kMaxKeys = 131072;

// See NamespaceStats.
struct RequestCounters {
  std::atomic<uint64_t> lookups = 0;
  std::atomic<uint64_t> short_lookups = 0;
  std::atomic<uint64_t> engine_tokens = 0;
};

class Namespace {
 public:
  explicit Namespace(NamespaceSpec spec);

  const NamespaceSpec& spec() const { return spec_; }
  NamespaceId id() const { return id_; }
  NameTag tenant_tag() const { return unstamped_.tenant; }
  NameTag name_tag() const { return unstamped_.name; }
  uint32_t groups() const { return spaces_.size(); }
  SpaceId space_id(uint32_t group) const { return spaces_[group]; }
  // Whether every leading part of a hit is a hit too, and is one run of bytes.
  bool plain() const { return groups() == 1 && spec_.groups[0].window_chunks == 0; }
  TokenCounters& tokens() const { return tokens_; }
  RequestCounters& requests() const { return requests_; }

  // Its origin has only the tags.
  ChunkInfo Chunk(uint32_t group, uint32_t position, const Key& key) const {
    return {{spaces_[group], key},
            static_cast<uint32_t>(spec_.groups[group].chunk_bytes),
            position,
            unstamped_};
  }

 private:
  const NamespaceSpec spec_;
  const NamespaceId id_;
  const Origin unstamped_;
  std::vector<SpaceId> spaces_;
  mutable TokenCounters tokens_;
  mutable RequestCounters requests_;
};

// The chunks of a prompt in every group, head first: that of position p and group g is at
// p * groups + g. Any thread may call it.
class Chain {
 public:
  // A store and a lease have a `stamp`, which says when they began.
  Chain(std::shared_ptr<const Namespace> space, absl::Span<const Key> keys,
        const Origin& stamp = {});

  const Namespace& space() const { return *namespace_; }
  const Origin& stamp() const { return stamp_; }
  absl::Span<const ChunkId> ids() const { return ids_; }
  uint32_t positions() const { return positions_; }
  // The StableHash of each chunk, and of the first chunk of each position. The first use computes
  // them.
  absl::Span<const uint64_t> hashes() const;
  absl::Span<const uint64_t> position_hashes() const;
  size_t Index(uint32_t position, uint32_t group) const {
    return size_t{position} * namespace_->groups() + group;
  }
  uint32_t GroupAt(size_t index) const { return index % namespace_->groups(); }
  ChunkInfo At(size_t index) const {
    return namespace_->Chunk(GroupAt(index), index / namespace_->groups(), ids_[index].key);
  }

 private:
  const std::shared_ptr<const Namespace> namespace_;
  const Origin stamp_;
  const uint32_t positions_;
  std::vector<ChunkId> ids_;
  mutable std::once_flag hashed_;
  mutable std::vector<uint64_t> hashes_;
  mutable std::vector<uint64_t> position_hashes_;  // Empty with one group.
};

// Makes a chain that holds a claim on the process's MemoryBudget for as long as it exists. Returns
// ResourceExhausted if a long chain does not fit.
absl::StatusOr<std::shared_ptr<const Chain>> NewChain(std::shared_ptr<const Namespace> space,
                                                      absl::Span<const Key> keys,
                                                      const Origin& stamp);

// Checks the length of a call's chain, and that `start` lies within it.
absl::Status CheckKeys(absl::Span<const Key> keys, uint32_t start);

class Namespaces {
 public:
  absl::StatusOr<NamespaceId> Open(NamespaceSpec spec);
  absl::StatusOr<std::shared_ptr<const Namespace>> Find(NamespaceId id, absl::string_view tenant);
  // Nothing unless the namespace is open.
  std::optional<GroupName> NameOf(SpaceId space) const;
  bool IsOpenFor(SpaceId space, absl::string_view tenant) const;
  std::vector<NamespaceStats> Stats() const;

 private:
  struct Entry {
    std::shared_ptr<const Namespace> space;
    FairLimiter::Permit memory;
    uint64_t last_use = 0;
  };

  absl::StatusOr<FairLimiter::Permit> Admit(const NamespaceSpec& spec)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool EvictIdle(absl::string_view tenant) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  FairLimiter memory_{0, "bytes in open namespaces, which the daemon's memory limit sets,",
                      "close some, hash their long fields or raise that limit"};
  mutable Mutex mutex_;
  absl::flat_hash_map<NamespaceId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<SpaceId, GroupName> names_ ABSL_GUARDED_BY(mutex_);
  uint64_t uses_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
