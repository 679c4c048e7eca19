// Which peers have lately said that they hold which chunks. It carries an answer over from a lookup
// to its load, and is no index: every lookup asks again. Any thread may call it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "common/mutex.h"
#include "server/tiers/peer/peer_link.h"
#include "server/tiers/tier.h"

namespace kvloft {

class PeerLocationCache {
 public:
  struct Source {
    std::shared_ptr<PeerLink> link;
    uint32_t size_bytes = 0;
  };

  // Takes the pool's rules, and goes by their ledger for peers. Chunks that are not live under that
  // are not seen, and none is while they have no such ledger.
  void SetRules(const RetentionRules& rules);
  bool met() const;
  Origin ToPool(const Origin& origin) const;

  // What one peer has answered to a question, which are numbered from 1 on. `findings` may be
  // empty, for no answer. It leaves those that count.
  void Note(const std::shared_ptr<PeerLink>& link, uint64_t question,
            absl::Span<const ChunkInfo> chunks, FindResult& findings);
  // Of one peer, or with null of all.
  void Forget(const ChunkId& id, const PeerLink* link);

  // Null unless a peer that is up has confirmed the chunk in its last answer. It only keeps the
  // sighting: the peer may still evict the chunk.
  std::unique_ptr<TierPin> TryPin(const ChunkId& id);
  // The peer that is up and has confirmed it last.
  std::optional<Source> Best(const ChunkId& id) const;

 private:
  class Kept;
  struct Holder {
    std::shared_ptr<PeerLink> link;
    uint64_t question = 0;  // 0 if it has not confirmed the chunk since.
  };
  struct Entry {
    Origin origin;
    uint32_t size_bytes = 0;
    uint32_t holds = 0;
    bool recent = false;  // It is in by_age_.
    absl::InlinedVector<Holder, 1> holders;
  };

  void Add(const ChunkInfo& chunk, const Origin& origin, Holder holder)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  const Holder* BestOf(const Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Live(const Origin& origin) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return rules_ && rules_->Live(origin);
  }
  void Release(const ChunkId& id);

  mutable Mutex mutex_;
  std::optional<RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);
  // An entry lasts while it is recent or held.
  absl::flat_hash_map<ChunkId, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::deque<ChunkId> by_age_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
