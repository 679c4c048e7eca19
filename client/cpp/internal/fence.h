// The client's side of an attachment's fence page; see docs/protocol.md. Any thread may call it.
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
  // Those that no ticket holds. One whose ticket was dropped under a claim may still be claimed.
  std::deque<uint32_t> idle_slots_ ABSL_GUARDED_BY(mutex_);
  uint64_t last_generation_ ABSL_GUARDED_BY(mutex_) = 0;
};

// The daemon's permission to carry out one transfer. It is revoked when the ticket goes.
class FenceTicket {
 public:
  // ResourceExhausted if every slot is taken.
  static absl::StatusOr<FenceTicket> Issue(std::shared_ptr<Fence> fence);

  FenceTicket(FenceTicket&&) noexcept = default;
  ~FenceTicket();

  uint32_t slot() const { return slot_; }
  uint64_t generation() const { return generation_; }

  // Takes the permission back. Returns whether the daemon is done writing under it; if not, ask
  // again later.
  bool Revoke() const;

 private:
  FenceTicket(std::shared_ptr<Fence> fence, uint32_t slot, uint64_t generation)
      : fence_(std::move(fence)), slot_(slot), generation_(generation) {}

  std::shared_ptr<Fence> fence_;
  uint32_t slot_;
  uint64_t generation_;
};

}  // namespace kvloft::client::internal
