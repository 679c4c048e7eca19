// Brings chunks to where an engine can copy from: verified, and in the pool. Any thread may call
// it, also under a lock.
//
// Requests for one chunk share one read. Loads go before read-ahead, and wait their turn for room
// in the pool. When leases leave no room at all, a load passes through a little ordinary memory
// instead, so it always ends.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "common/mutex.h"
#include "server/cache/hierarchy.h"

namespace kvloft {

// A chunk's verified bytes, which stay where they are for as long as this exists.
struct Resident {
  std::vector<Bytes> pages;
  Pin pin;
  Mapping overflow;  // In place of the pin.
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
    // On a worker thread with no lock held. `failure` applies if `chunk` is null.
    virtual void Arrived(size_t tag, std::shared_ptr<const Resident> chunk, Miss failure) = 0;
  };

  explicit Promoter(Hierarchy& hierarchy) : hierarchy_(hierarchy) {}

  // The waiter must let go of what arrives without waiting for more to arrive.
  void Fetch(const ChunkInfo& chunk, std::weak_ptr<Waiter> waiter, size_t tag);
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
  };

  PromotionPtr NewPromotion(const ChunkInfo& chunk) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Pump() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void PumpReadAhead() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool StartFromPool(const PromotionPtr& promotion);
  bool StartFromTier(const PromotionPtr& promotion) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void StartInOverflow(const PromotionPtr& promotion) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Resident> Lend(Resident resident, uint64_t size_bytes, uint64_t& lent_bytes)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void VerifyInPool(const PromotionPtr& promotion, Pin pin);
  void ReadIntoOverflow(const PromotionPtr& promotion);
  void ReadFrom(const PromotionPtr& promotion, Level level);
  void VerifyRead(const PromotionPtr& promotion, Level level, const absl::StatusOr<Label>& label);
  void Finish(const PromotionPtr& promotion, bool arrived);

  Hierarchy& hierarchy_;
  Mutex mutex_;
  absl::flat_hash_map<ChunkId, PromotionPtr> promotions_ ABSL_GUARDED_BY(mutex_);
  std::deque<PromotionPtr> waiting_for_room_ ABSL_GUARDED_BY(mutex_);
  std::deque<QueuedReadAhead> read_ahead_ ABSL_GUARDED_BY(mutex_);
  // Being read, or arrived and not yet let go of.
  uint64_t lent_pool_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t lent_overflow_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
