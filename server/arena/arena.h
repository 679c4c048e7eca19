// Which chunks a data file holds, where, and which to evict next. The pool and each drive have one.
// It touches no file: its owner moves the bytes and writes the records. Any thread may call it.
//
// A chunk is allocated, filled, sealed with its checksum and published. Until it is published only
// its Pin knows of it, so two writers of one key never share space. A chunk that is not live
// under the rules is absent for every call.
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

// Keeps a chunk in its arena. While any Pin exists, its bytes are neither moved nor reused. Only
// the end of a chunk's last Pin takes the arena's lock.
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

  explicit operator bool() const { return entry_ != nullptr; }
  const ChunkInfo& chunk() const { return entry_->placement.chunk; }
  // The chunk's origin under the pool's ledger. It takes the arena's lock.
  Origin OriginForPool() const;
  // Its checksum means something once the chunk is sealed.
  const Placement& placement() const { return entry_->placement; }

  // For the one who fills the chunk with another tier's copy, before it is sealed. The tenant
  // stays.
  void Inherit(const Origin& origin) const;

  bool sealed() const { return entry_->sealed; }
  // Once, by the one who filled the chunk, before its records are written.
  void Seal(uint64_t checksum) const {
    entry_->placement.checksum = checksum;
    entry_->sealed = true;
  }

  // False for bytes that an earlier process wrote, or that are in doubt, until they have passed
  // their checksum.
  bool trusted() const { return entry_->trusted; }
  void Trust() const { entry_->trusted = true; }
  // Only for a sealed chunk.
  void Distrust() const { entry_->trusted = false; }

 private:
  friend class Arena;
  Pin(Arena* arena, ArenaEntry* entry) : arena_(arena), entry_(entry) {}
  void Release() const;

  Arena* arena_ = nullptr;
  ArenaEntry* entry_ = nullptr;
};

// A promoted chunk is on probation until it proves useful in the pool. Such chunks displace others
// only until they fill half of their tenant's room, and then each other, so no flood of them
// flushes it.
enum class Segment { kProven, kOnProbation };

enum class AllocError : uint8_t {
  kFull,       // Of pinned chunks, or of those of tenants that have less.
  kOverQuota,  // The tenant has pinned all that it may.
  kNotLive,
};

// It must outlive its Pins.
class Arena {
 public:
  // Told, under the arena's lock, of each slot whose record must be cleared. The owner does that
  // before it writes to any space allocated later.
  using RetireSlot = std::function<void(uint32_t slot)>;

  // `zone_ends` are those of FreeSpace.
  Arena(uint64_t capacity_pages, Recovered recovered, RetireSlot retire_slot,
        Policy policy = Policy::kAdaptive, const std::vector<uint64_t>& zone_ends = {});

  uint64_t capacity_bytes() const { return capacity_pages_ * kPageBytes; }
  Policy policy() const { return policy_; }

  // What its folder held when it was opened.
  const PlaceReport& place() const { return place_; }
  // Takes the pool's rules, and goes by the ledger that they list for this place.
  void SetRules(const RetentionRules& rules);
  // False until rules list this place. Before that it may hold chunks that a purge is waiting to
  // end, so it must not be used.
  bool met() const { return met_; }
  std::shared_ptr<const RetentionRules> rules() const;

  bool Contains(const ChunkId& id) const;
  // Where a sealed chunk lies now. Nothing keeps it there.
  std::optional<Placement> Peek(const ChunkId& id) const;
  // Whether some of these pages belong to a chunk that is allocated and has yet to be published.
  bool IsFilling(PageRange range) const;
  // An empty Pin if the chunk is absent.
  Pin Find(const ChunkId& id);
  // For a pin that may last: empty also if the tenant has pinned all that it may.
  Pin TryPin(const ChunkId& id);
  // The same for each id in order, at a fraction of the cost.
  std::vector<Pin> TryPinAll(absl::Span<const ChunkId> ids);
  // The second request that loads a chunk ends its probation. `request` is a number other than 0.
  // Empty pins are skipped.
  void NoteLoad(absl::Span<const Pin> pins, uint32_t request);
  // Marks a chain, given head first, as just used. kProven ends its probation.
  void Touch(absl::Span<const ChunkId> chain, const Access& use,
             Segment standing = Segment::kOnProbation);

  // Evicts what it must. An empty Pin if it cannot, and then `refusal` says why. `zone` is a
  // wish for where the chunk lies, and has no say in what is evicted.
  Pin Allocate(const ChunkInfo& chunk, Segment standing = Segment::kProven,
               AllocError* refusal = nullptr, std::optional<uint32_t> zone = std::nullopt);
  // All of its pages must have been written. False if the id has been published meanwhile, or the
  // chunk is no longer live. The space is then freed with the Pin.
  bool Publish(const Pin& pin);
  // Unpublishes the chunk, and says whether it was still published. Its space is freed with its
  // last Pin.
  bool Erase(const Pin& pin);

  // Replaces the observer, which may be null. The former one is not running once this returns.
  void Observe(Observer observer);
  // Appends the next few published chunks to `ids`.
  ListCursor List(uint64_t cursor, std::vector<ChunkId>& ids) const;
  // Tells the observer of the next few, for an arena that joins or leaves a tier in use.
  ListCursor Announce(uint64_t cursor, Change change) const;

  std::vector<PageRange> Holes() const;
  ArenaUsage Usage() const;

  // Any of the free space may hold bytes that an earlier process left.
  void MarkAllFreeSpaceDirty();
  // The steps of a scrub, in order. None holds the lock for long.
  bool MayHoldExpired() const;
  ListCursor WithdrawDead(uint64_t cursor);
  // All used free space is owed from now on. So may be the pages of unpublished chunks that are
  // purged or unfinished, unless these are published after all.
  void MarkForErase(bool under_pins_too);
  // Takes some of the owed free space out of use, to be erased and returned.
  std::vector<PageRange> TakeRangesToErase();
  void ReturnErasedRanges(absl::Span<const PageRange> ranges, bool erased);
  struct Debt {
    bool in_free_space = false;
    bool under_pins = false;
  };
  Debt debt() const;

 private:
  friend class Pin;

  uint64_t FreePages() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return space_.free_pages() + borrowed_pages_;
  }
  void KeepSome(absl::Span<const ChunkId> ids, std::vector<Pin>& pins);
  ArenaEntry* LiveEntryOf(const ChunkId& id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pin NewPin(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Pin NewLastingPin(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unpin(ArenaEntry& entry);
  void Rank(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool MakeRoom(TenantState& asker, uint64_t pages, Segment standing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool OverProbationShare(TenantState& asker, uint64_t pages, Segment standing)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool EvictOne(TenantState& occupant, bool on_probation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void GiveSpace(ArenaEntry& entry, Segment standing, std::optional<uint32_t> zone)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  uint32_t TakeSlot() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndProbation(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteExpiry(const ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SetTainted(ArenaEntry& entry, bool tainted) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two destroy an entry that is not pinned.
  Liveness WithdrawIfDead(ArenaEntry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Withdraw(ArenaEntry& entry, Change change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Unpublish(ArenaEntry& entry, Change change) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Destroy(ArenaEntry* entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t capacity_pages_;
  const Policy policy_;
  const uint64_t damaged_at_start_;
  const PlaceReport place_;
  const RetireSlot retire_slot_;
  std::atomic<bool> met_ = false;

  mutable Mutex mutex_;
  std::shared_ptr<const RetentionRules> rules_ ABSL_GUARDED_BY(mutex_);
  // An entry lives while it is published or pinned.
  EntryIndex index_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<ArenaEntry*> unpublished_ ABSL_GUARDED_BY(mutex_);
  Observer observer_ ABSL_GUARDED_BY(mutex_);
  TenantLedger tenants_ ABSL_GUARDED_BY(mutex_);
  FreeSpace space_ ABSL_GUARDED_BY(mutex_);
  bool zones_matter_ ABSL_GUARDED_BY(mutex_) = false;  // Since one of several was wished for.
  DirtyRegions dirty_regions_ ABSL_GUARDED_BY(mutex_);
  uint64_t borrowed_pages_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t tainted_entries_ ABSL_GUARDED_BY(mutex_) = 0;
  // No published chunk expires before this.
  absl::Time next_expiry_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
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
