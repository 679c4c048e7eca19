// The client's side of the fence page, the shared memory through which a client revokes a transfer
// even from a frozen daemon. common/fence.h explains the protocol. Any thread may call it.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "absl/status/statusor.h"
#include "common/fence.h"
#include "common/mutex.h"
#include "common/unique_fd.h"

namespace kvloft::client::internal {

class Fence {
 public:
  // `daemon` becomes readable when the daemon has exited.
  Fence(Mapping page, UniqueFd daemon);

 private:
  friend class FenceTicket;

  const FencePage page_;
  const UniqueFd daemon_;
  Mutex mutex_;
  // The slots that no ticket holds. The daemon may still have a claim on one, if it was copying
  // when the ticket was destroyed. Issue skips such a slot.
  std::deque<uint32_t> idle_slots_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_generation_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The daemon's permission to carry out one transfer. The destructor revokes it.
class FenceTicket {
 public:
  // Returns ResourceExhausted if every slot is taken.
  static absl::StatusOr<FenceTicket> Issue(std::shared_ptr<Fence> fence);

  FenceTicket(FenceTicket&&) noexcept = default;
  ~FenceTicket();

  uint32_t slot() const { return slot_; }
  uint64_t generation() const { return generation_; }

  // Revokes the permission. Returns false while the daemon may still be writing to the transfer's
  // blocks, in which case the caller polls it.
  bool Revoke() const;

 private:
  FenceTicket(std::shared_ptr<Fence> fence, uint32_t slot, uint64_t generation)
      : fence_(std::move(fence)), slot_(slot), generation_(generation) {}

  std::shared_ptr<Fence> fence_;
  uint32_t slot_;
  uint64_t generation_;
};

}  // namespace kvloft::client::internal
