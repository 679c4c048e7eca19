// The order in which a thread may take locks, outermost first. A thread that holds a lock may take
// only locks of a later rank, so no two threads can wait for each other. Debug and sanitizer builds
// check this at every acquisition (common/mutex.h), and other builds pay nothing for it.
//
// A mutex needs a rank only if another lock is ever taken while it is held.
#pragma once

#include <cstdint>

namespace kvloft {

enum class LockRank : uint8_t {
  // Those of kvloft-bench, which are held around calls on the client.
  kBench,
  // The C++ client. Its locks and the daemon's are never held together.
  kClientTransfer,
  kClientConnection,
  kClientRegistration,
  kClientAttachment,
  kClientChannel,

  // The locks of server/rpc and server/metrics, which may be held around calls on the cache.
  kFrontEnd,

  // These three are held while most of the cache is called.
  kPendingAccesses,  // One tenant's, in LookupPath.
  kTierSizes,
  kRetentionChange,  // While the tiers are given new rules.

  // The cache's tables: Attachments, Namespaces, LeaseTable, StorePath and NamedPins.
  kCacheTable,
  // One load, or one slice of a store.
  kTransfer,
  kStore,
  kCascade,
  kPromoter,
  kLease,
  kAttachment,
  kTimedPins,
  kPatrol,
  kTierAdmission,
  kTierGuard,
  kRetention,
  kWriteSource,  // While a tier is told how far a chunk has been copied.

  // Moving the pool to new files: it is unpinned from CUDA, and its pages are replaced.
  kPoolUnpinning,
  kCudaStartup,
  kCuda,
  kPoolPages,

  // A tier that is still opening, around the tier itself.
  kLateTier,
  // A tier's own state: its drives, its peers, or its packs that are being read or written.
  kTier,
  // What a tier holds where: Arena, Catalog, PeerLocationCache, and a link to one peer.
  kTierIndex,
  // Whatever only queues work under its lock: a drive, or a pool of threads.
  kQueue,

  // The default: no other lock is taken while one of these is held.
  kLeaf,
};

}  // namespace kvloft
