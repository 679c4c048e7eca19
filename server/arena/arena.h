// The allocator, index and eviction order of one data file. The pool and each drive have an arena.
// It does no I/O: its *owner* (server/tiers/pool or server/tiers/disk) moves the bytes, and writes
// the records of the table (format/table.h) from which a restart recovers the chunks.
//
// A write:
//  1. Allocate evicts as needed and returns a Pin on fresh pages. Only that Pin knows of the chunk,
//     so two writers of one key never share space.
//  2. The owner fills the pages.
//  3. Pin::Seal sets the checksum, and the owner writes the chunk's records.
//  4. Publish puts the chunk into the index. Of two writers of one key, the first wins.
// The pool may publish before it seals, so that a store need not wait for its checksum.
//
// A read: Find or TryPin returns a Pin, whose placement() says which pages to read. The reader must
// verify a chunk that is not trusted(). Touch then marks the chain as used.
//
// Removal: eviction takes only unpinned chunks. The pool takes those that an engine holds first,
// and those that a tier has yet to write last (arena_holds.cc). A purge, an expiry or Erase
// *withdraws* a chunk, which removes it from the index even if it is pinned. A chunk that is not
// live under the rules counts as absent, and is withdrawn by the next call that tries to pin it, or
// by the Eraser. erase/eraser.h tells how its bytes are then zeroed and synced.
//
// Ownership: the arena owns each ArenaEntry, and a Pin is a counted reference to one. An entry and
// its pages live for as long as it is published or pinned:
//   filling     pinned, and not in the index
//   published   in the index, and evictable while no Pin exists
//   withdrawn   out of the index, and freed with its last Pin
//
// Threads: the arena has none, and any thread may call it. One mutex guards it. The Observer and
// SlotFreed run under that mutex, so they must not call the arena or release a Pin.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "common/mutex.h"
#include "server/arena/entry.h"
#include "server/arena/entry_index.h"
#include "server/arena/erase/dirty_regions.h"
#include "server/arena/format/recovery.h"
#include "server/arena/format/table.h"
#include "server/arena/free_space.h"
#include "server/arena/tenant_ledger.h"
#include "server/core/chunk.h"
#include "server/core/observer.h"
#include "server/core/retention_rules.h"
#include "server/core/usage.h"

namespace kvloft {

class Arena;

// A counted reference to a chunk in an arena. While any Pin exists, the chunk's bytes are neither
// moved nor reused. Releasing a Pin takes the arena's lock only if it is the chunk's last.
class Pin {
 public:
  Pin() = default;
  Pin(Pin&& other) noexcept : arena_(other.arena_), entry_(std::exchange(other.entry_, nullptr)) {}
  Pin& operator=(Pin other) noexcept {
    std::swap(arena_, other.arena_);
    std::swap(entry_, other.entry_);
    return *this;
  }
  ~Pin() {
    if (entry_ != nullptr) Release();
  }

  // Another pin on the same chunk, which need not be published.
  Pin Duplicate() const {
    ++entry_->pins;
    return {arena_, entry_};
  }

  explicit operator bool() const { return entry_ != nullptr; }
  const ChunkInfo& chunk() const { return entry_->placement.chunk; }
  // The chunk's origin, translated to the pool's purge ledger. This takes the arena's lock.
  Origin OriginForPool() const;
  // Its checksum is valid only once the chunk is sealed.
  const Placement& placement() const { return entry_->placement; }

  // Gives a promoted chunk the origin of the copy that it was filled from. Call it before Seal. The
  // origin's tenant must be the same.
  void SetOrigin(const Origin& origin) const;

  bool sealed() const { return entry_->sealed; }
  // Whoever filled the chunk calls this once, before the chunk's records are written.
  void Seal(uint64_t checksum) const {
    entry_->placement.checksum = checksum;
    entry_->sealed = true;
  }

  // False for a chunk that an earlier process wrote, or that is suspected of damage, until its
  // checksum has been verified.
  bool trusted() const { return entry_->trusted; }
  void Trust() const { entry_->trusted = true; }
  // The chunk must be sealed.
  void Distrust() const { entry_->trusted = false; }

 private:
  friend class Arena;
  Pin(Arena* arena, ArenaEntry* entry) : arena_(arena), entry_(entry) {}
  void Release() const;

  Arena* arena_ = nullptr;
  ArenaEntry* entry_ = nullptr;
};

// As in segmented LRU, a promoted chunk is on probation until it proves useful in the pool. Chunks
// on probation evict others only until they fill half of the space that their tenant can get. After
// that they evict each other, so a scan cannot flush the pool.
enum class Segment { kProtected, kProbation };

// What an allocation may evict.
struct Room {
  enum class Limit : uint8_t { kAny, kHeldChunks, kFreeSpace };

  Segment segment = Segment::kProtected;
  Limit limit = Limit::kAny;
  // For a chunk that an engine offers. It evicts nothing of its tenant's that is worth more.
  const LastUse* offered = nullptr;
};

enum class AllocError : uint8_t {
  kFull,       // The rest is pinned, or belongs to tenants that have used less of their quotas.
  kOverQuota,  // The tenant has pinned all that it may.
  kNotLive,    // The chunk is purged or expired.
  kDeclined,   // There is something to evict, but the Room does not allow it.
};

// An arena must outlive its Pins.
class Arena {
 public:
  // Called under the arena's lock for each table slot whose record must be cleared. The owner must
  // clear it before writing to any space that is allocated later.
  using SlotFreed = std::function<void(uint32_t slot)>;

  // See FreeSpace for `zone_ends`.
  Arena(uint64_t capacity_pages, Recovered recovered, SlotFreed slot_freed,
        Policy policy = Policy::kAdaptive, const std::vector<uint64_t>& zone_ends = {});

  uint64_t capacity_bytes() const { return capacity_pages_ * kPageBytes; }
  Policy policy() const { return policy_; }

  // The identity and the purges that its folder held when it was opened.
  const PlaceReport& place() const { return place_; }
  // Takes the pool's rules, and applies the purge ledger that they list for this place.
  void SetRules(const RetentionRules& rules);
  // False until the rules list this place. Until then the arena must not be used, because it may
  // hold chunks that a purge has yet to reach.
  bool met() const { return met_; }
  std::shared_ptr<const RetentionRules> rules() const;

  bool Contains(const ChunkId& id) const;
  // Where a sealed chunk lies now, whether it is live or not. It is not pinned, so its pages may be
  // reused at any moment.
  std::optional<Placement> Peek(const ChunkId& id) const;
  // Whether some of these pages belong to a chunk that is allocated and has yet to be published.
  bool IsFilling(PageRange range) const;
  // Returns an empty Pin if the chunk is absent. It ignores the tenant's limit on pins, so it is
  // for brief use.
  Pin Find(const ChunkId& id);
  // Like Find, for a pin that may last. It also fails if the tenant has pinned all that it may.
  Pin TryPin(const ChunkId& id);
  // TryPin for each id in order, at a fraction of the cost.
  std::vector<Pin> TryPinAll(absl::Span<const ChunkId> ids);
  // Records that a request has loaded these chunks. A second request ends a chunk's probation, and
  // a held chunk becomes shared.
  // `request` must not be 0. Empty pins are skipped.
  void RecordLoad(absl::Span<const Pin> pins, uint32_t request);
  // Marks a chain, given head first, as just used. Segment::kProtected also ends its probation.
  void Touch(absl::Span<const ChunkId> chain, const Access& use,
             Segment segment = Segment::kProbation);

  // Evicts as needed. If that cannot free enough, it returns an empty Pin and sets `error`. `zone`
  // is a hint for where to put the chunk, and does not affect which chunks are evicted.
  Pin Allocate(const ChunkInfo& chunk, const Room& room = {}, AllocError* error = nullptr,
               std::optional<uint32_t> zone = std::nullopt);
  // Makes the chunk visible. All of its pages must have been written. Returns false if another
  // writer has published the id meanwhile, or if the chunk is no longer live. Its space is then
  // freed with the Pin.
  bool Publish(const Pin& pin);
  // Withdraws the chunk, and returns whether it was still published. Its space is freed with its
  // last Pin, but is not zeroed.
  bool Erase(const Pin& pin);

  // An engine's own cache is a holder. Its holds end when it is removed.
  Holder AddHolder();
  void RemoveHolder(Holder holder);
  // Marks the chunks, given head first, as held. One that another holder has had is shared instead.
  // kNoHolder stands for a client that relies on the pool, and only makes held chunks shared.
  void Hold(absl::Span<const ChunkId> chain, Holder holder);
  // The chunk is not evicted early for being held, until it has been offered.
  void Share(const Pin& pin);
  // Ends the holds on offered chunks, given head first, and ranks each by its last use.
  void PlaceOffered(absl::Span<const ChunkId> chain, absl::Span<const LastUse> uses);
  // Between these calls a tier is waiting to write the chunk, so a hold does not hasten its
  // eviction. If it is `spared`, the policy evicts others in its place too.
  void AwaitWrite(const ChunkInfo& chunk, bool spared);
  void EndAwaitWrite(const ChunkInfo& chunk, bool spared);

  // Replaces the observer, which may be null. The former one is not running once this returns.
  void Observe(Observer observer);
  // Appends the next few published chunks to `ids`.
  ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const;
  // Reports the next few chunks to the observer, for an arena that joins or leaves a running tier.
  ListCursor ReplayToObserver(uint64_t cursor, Change change) const;

  std::vector<PageRange> Holes() const;
  ArenaUsage Usage() const;
  // How much more the tenant can allocate before anything is evicted.
  uint64_t RoomBytes(NameTag tenant);

  // Call this after recovery, because any free space may hold bytes that an earlier process left.
  void MarkAllFreeSpaceDirty();

  // The Eraser's steps follow, in the order in which it calls them. None holds the lock for long.

  // False if no chunk can have expired since the last pass of WithdrawDead.
  bool MayHoldExpired() const;
  // Withdraws the purged and expired chunks among the next few.
  ListCursor WithdrawDead(uint64_t cursor);
  // Sets `pin`, which must be empty, to the first untrusted chunk among the next few, if any.
  // Unlike List and Find, it includes the chunks that are withheld because the clock is in doubt.
  ListCursor PinNextUntrusted(uint64_t cursor, Pin& pin);
  // Marks every free region that once held data as needing to be zeroed. With `include_pinned` it
  // also marks the unpublished chunks that may hold purged bytes. Their pages are zeroed once they
  // are freed, unless the chunk is published after all.
  void MarkForErase(bool include_pinned);
  // Takes some of the marked free space out of use. The caller zeroes it and returns it.
  std::vector<PageRange> TakeRangesToErase();
  void ReturnErasedRanges(absl::Span<const PageRange> ranges, bool erased);
  // What is marked and has not been taken yet.
  struct PendingErase {
    bool in_free_space = false;
    bool under_pins = false;
  };
  PendingErase pending_erase() const;

 private:
  friend class Pin;

  // How many tiers are waiting to write a chunk, and for how many of them it is spared.
  struct Awaited {
    uint16_t tiers = 0;
    uint16_t spared = 0;
  };

  uint64_t FreePages() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return space_.free_pages() + erasing_pages_;
  }
  void TryPinBatch(absl::Span<const ChunkId> ids, std::vector<Pin>& pins);
  ArenaEntry* LiveEntryOf(const ChunkId& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pin NewPin(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pin NewPinWithinQuota(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unpin(ArenaEntry& entry);
  void AddToEvictionOrder(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These return what stopped them, if anything did.
  std::optional<AllocError> EvictToFit(TenantState& requester, uint64_t pages, const Room& room)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<AllocError> EvictFor(TenantState& requester, uint64_t pages, const Room& room)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::optional<AllocError> EvictOne(TenantState& tenant_state, bool on_probation, const Room& room)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool OverProbationShare(TenantState& requester, uint64_t pages, Segment segment)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  ArenaEntry* HeldVictim(TenantState& tenant_state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  ArenaEntry* PolicyVictim(TenantState& tenant_state) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetHolding(ArenaEntry& entry, Holding holding) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ShareIfHeld(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RelistIfHeld(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AssignSpace(ArenaEntry& entry, Segment segment, std::optional<uint32_t> zone)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint32_t TakeSlot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndProbation(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateNextExpiry(const ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetNeedsErase(ArenaEntry& entry, bool needs_erase) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two destroy the entry unless it is pinned.
  Liveness WithdrawIfDead(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Withdraw(ArenaEntry& entry, Change change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unpublish(ArenaEntry& entry, Change change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Destroy(ArenaEntry* entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t capacity_pages_;
  const Policy policy_;
  const uint64_t damaged_at_start_;
  const PlaceReport place_;
  const SlotFreed slot_freed_;
  std::atomic<bool> met_ = false;

  mutable Mutex mutex_{LockRank::kTierIndex};
  std::shared_ptr<const RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);
  // An entry lives while it is published or pinned.
  EntryIndex index_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<ArenaEntry*> unpublished_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  TenantLedger tenants_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<Holder> holders_ ABSL_GUARDED_BY(mutex_);
  Holder last_holder_ ABSL_GUARDED_BY(mutex_) = kNoHolder;
  absl::flat_hash_map<ChunkId, Awaited> awaited_ ABSL_GUARDED_BY(mutex_);
  FreeSpace space_ ABSL_GUARDED_BY(mutex_);
  bool zones_matter_ ABSL_GUARDED_BY(mutex_) = false;  // Set once a caller has asked for a zone.
  DirtyRegions dirty_regions_ ABSL_GUARDED_BY(mutex_);
  uint64_t erasing_pages_ ABSL_GUARDED_BY(mutex_) = 0;  // Free pages that the Eraser has taken.
  int64_t entries_to_erase_ ABSL_GUARDED_BY(mutex_) = 0;
  // No published chunk expires before this.
  absl::Time next_expiry_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  // How many entries there are of each size.
  absl::flat_hash_map<uint64_t, uint64_t> entries_by_pages_ ABSL_GUARDED_BY(mutex_);
  std::deque<uint32_t> free_slots_ ABSL_GUARDED_BY(mutex_);
  uint32_t next_slot_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t next_sequence_ ABSL_GUARDED_BY(mutex_) = 1;
  uint64_t pinned_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t evicted_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t purged_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t expired_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
