// Brings chunks to where an engine can copy from: verified, and in the pool. Any thread may call
// it, also under a lock.
//
// Requests for one chunk share one read. Loads go before read-ahead, and wait their turn for room
// in the pool. When leases leave no room at all, a load passes through a little ordinary memory
// instead, so it always ends. Each tier has a lane of its own, so none waits behind another. In a
// lane the loads take turns, so a small one does not wait for all that large ones have asked for.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/memory_budget.h"
#include "common/mutex.h"
#include "server/cache/tiering/hierarchy.h"

namespace kvloft {

// A chunk's bytes, which stay where they are for as long as this exists.
struct Resident {
  std::vector<Bytes> pages;
  Pin pin;
  MemoryBudget::Claim overflow_memory;
  Mapping overflow;  // In place of the pin.
  // They have passed their checksum on this very trip, so the copy need not check them again.
  bool just_verified = false;
};

// Chunks that a load is likely to want. They are read as room allows, and may be evicted again.
struct ReadAhead {
  std::vector<ChunkInfo> chunks;
  std::atomic<bool> cancelled = false;
};

class Promoter {
 public:
  class Waiter {
   public:
    virtual ~Waiter() = default;
    // On a thread of the workers or of a drive, with no lock held. `failure` applies if `chunk` is
    // null.
    virtual void Arrived(size_t tag, std::shared_ptr<const Resident> chunk, Miss failure) = 0;

   private:
    friend class Promoter;
    // By level: the turn at which what it has asked for ends. Under the promoter's lock.
    std::vector<uint64_t> turns_;
  };

  explicit Promoter(Hierarchy& hierarchy);

  // How much one load asks for at a time, of chunks that were found at a level.
  struct Window {
    uint64_t size_bytes;
    uint64_t chunks;
  };
  Window WindowOf(Level level) const {
    return {windows_[level].size_bytes, windows_[level].chunks};
  }
  // With the window that the level's TierState has.
  void SetWindow(Level level, Window wanted);

  // The waiter must let go of what arrives without waiting for more to arrive.
  void Fetch(const ChunkInfo& chunk, const std::shared_ptr<Waiter>& waiter, size_t tag);
  // Null if it has no room for more.
  std::shared_ptr<ReadAhead> Prefetch(std::vector<ChunkInfo> chunks);
  // Drops all read-ahead that has not begun.
  void Stop();

 private:
  struct Promotion;
  using PromotionPtr = std::shared_ptr<Promotion>;
  struct QueuedReadAhead {
    std::shared_ptr<ReadAhead> list;
    size_t next = 0;
    Level waits_for = kPoolLevel;  // The lane that had no room for its next chunk.
  };
  struct Lane {
    bool Full() const;
    bool TakesReadAhead() const;

    uint64_t window_bytes = 0;
    uint64_t window_chunks = 0;
    // These bound what a tier that hangs can pin: so many bytes, or two chunks up to this size.
    uint64_t max_reading_bytes = 0;
    uint64_t max_paired_bytes = 0;
    // By turn, which counts the bytes that one load may have been served.
    std::multimap<uint64_t, PromotionPtr> waiting;
    uint64_t turn = 0;  // Of the last to leave the line.
    uint64_t reading_bytes = 0;
    uint64_t reading_chunks = 0;
    // Being read, or arrived and not yet let go of.
    uint64_t lent_pool_bytes = 0;
    uint64_t lent_overflow_bytes = 0;
  };

  PromotionPtr NewPromotion(const ChunkInfo& chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Enqueue(const PromotionPtr& promotion, Level from, Waiter* asker = nullptr)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pump() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PumpLane(Level level) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool PumpReadAhead(QueuedReadAhead& queued) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartFromPool(const PromotionPtr& promotion);
  bool StartFromTier(const PromotionPtr& promotion, Level level, AllocError& refusal)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartInOverflow(const PromotionPtr& promotion, Level level)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void BeginRead(Promotion& promotion, Level level, Resident resident, uint64_t& lent_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndRead(Promotion& promotion) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void VerifyInPool(const PromotionPtr& promotion, Pin pin);
  void ReadIntoOverflow(const PromotionPtr& promotion);
  void Read(const PromotionPtr& promotion);
  void StartNextRead(Promotion& ended);
  void VerifyRead(const PromotionPtr& promotion, const absl::StatusOr<ReadResult>& label);
  void Accept(const PromotionPtr& promotion, const ReadResult& label);
  void TryFrom(const PromotionPtr& promotion, Level level);
  void Finish(const PromotionPtr& promotion, bool arrived);

  Hierarchy& hierarchy_;
  // Each load reads these for each chunk, so they need no lock.
  struct AtomicWindow {
    std::atomic<uint64_t> size_bytes;
    std::atomic<uint64_t> chunks;
  };
  std::vector<AtomicWindow> windows_;  // By level.
  Mutex mutex_;
  absl::flat_hash_map<ChunkId, PromotionPtr> promotions_ ABSL_GUARDED_BY(mutex_);
  std::vector<Lane> lanes_ ABSL_GUARDED_BY(mutex_);  // By level. The pool's is unused.
  std::deque<QueuedReadAhead> read_ahead_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
