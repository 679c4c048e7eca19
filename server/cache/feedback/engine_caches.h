// The engines' own prefix caches, which let the pool be exclusive: when it is short of room, it
// keeps no copy of what an engine holds. Any thread may call it, with no lock of the cache held.
//
// The life of a chunk that an engine holds:
//
// 1. The engine reports its cache, under an id of its choice.
// 2. A store names that id. The pool marks its copies as held (Arena::Hold), and evicts those
//    before all others. If it has no room and no tier needs the chunks, it does not even take them.
//    The response gives the engine each chunk's origin.
// 3. The engine asks what its chunks are worth (AccessTracker::Rank), and evicts the least
// valuable.
// 4. Just before, it offers them: a store that brings the origins back, so that purges and the TTL
//    still apply. The pool ranks them by their last real use, and may decline them. So the engine
//    and the pool together evict what one cache of both sizes would.
//
// The daemon keeps no list of an engine's chunks, and nothing is wrong if an offer never comes. It
// only costs a miss, as does a request that goes to another engine than the holder. Where such
// misses are frequent, the pool goes back to keeping copies for that namespace.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/mutex.h"
#include "server/arena/arena.h"
#include "server/cache/feedback/access_tracker.h"
#include "server/cache/model/attachments.h"

namespace kvloft {

class EngineCaches {
 public:
  struct Found {
    Holder holder = kNoHolder;
    // False while too many requests ask for chunks that another engine holds.
    bool exclusive = false;
  };

  EngineCaches(Arena& pool, AccessTracker& accesses) : pool_(pool), accesses_(accesses) {}

  // Replaces the attachment's engine cache, unless it has that id already.
  void Report(Attachment& owner, const Namespace& space, const EngineCacheReport& report);
  // Once the attachment has ended, no report brings its cache back.
  void End(AttachmentId attachment);
  std::optional<Found> Find(const Namespace& space, uint64_t id) const;

  // A request got `served` positions from its engine's cache or from this one. `on_engine` others
  // were held by some engine, and so were a miss unless the pool had kept copies.
  void RecordLookup(const Namespace& space, uint32_t served, uint32_t on_engine);
  // A peer has asked for a chunk, which may be one that an engine holds.
  void RecordPeerLookup(const ChunkId& id);

  // An origin in the form that an engine keeps until its offer.
  std::string WriteOrigin(const Origin& origin) const;
  // `stamp` is that of the offer, which supplies the tenant and the name.
  absl::StatusOr<Origin> ReadOrigin(absl::string_view bytes, const Origin& stamp) const;

 private:
  struct EngineCache {
    AttachmentId attachment;
    uint64_t id = 0;
    uint64_t capacity_bytes = 0;
    Holder holder = kNoHolder;
  };
  // The engine caches of one namespace, and the decaying counts of RecordLookup.
  struct Engines {
    NameTag tenant = 0;
    std::vector<EngineCache> caches;
    double served = 0;
    double on_engine = 0;
  };

  void Remove(AttachmentId attachment) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Arena& pool_;
  AccessTracker& accesses_;

  mutable Mutex mutex_{LockRank::kCacheTable};
  // A namespace goes by the space of its first group, since that is all that a peer names.
  absl::flat_hash_map<SpaceId, Engines> by_space_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<AttachmentId, SpaceId> spaces_ ABSL_GUARDED_BY(mutex_);
  uint64_t capacity_bytes_ ABSL_GUARDED_BY(mutex_) = 0;  // Of all engine caches.
};

}  // namespace kvloft
