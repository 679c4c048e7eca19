#include "client/cpp/internal/fence.h"

#include <poll.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_cat.h"

namespace kvloft::client::internal {

Fence::Fence(Mapping page, UniqueFd daemon)
    : page_(std::move(page)), daemon_(std::move(daemon)), idle_slots_(FencePage::kSlots) {
  std::iota(idle_slots_.begin(), idle_slots_.end(), 0);
}

absl::StatusOr<FenceTicket> FenceTicket::Issue(std::shared_ptr<Fence> fence) {
  Fence& shared = *fence;
  MutexLock lock(shared.mutex_);
  const auto free = std::ranges::find_if(
      shared.idle_slots_, [&](uint32_t slot) { return !shared.page_.slot(slot).claimed(); });
  if (free == shared.idle_slots_.end()) {
    return absl::ResourceExhaustedError(
        absl::StrCat(FencePage::kSlots, " transfers are under way; wait for one to end"));
  }
  const uint32_t slot = *free;
  shared.idle_slots_.erase(free);
  shared.page_.slot(slot).Begin(++shared.last_generation_);
  return FenceTicket(std::move(fence), slot, shared.last_generation_);
}

FenceTicket::~FenceTicket() {
  if (fence_ == nullptr) return;
  fence_->page_.slot(slot_).Cancel();
  MutexLock lock(fence_->mutex_);
  fence_->idle_slots_.push_back(slot_);
}

bool FenceTicket::Revoke() const {
  FenceSlot& slot = fence_->page_.slot(slot_);
  slot.Cancel();
  if (!slot.claimed()) return true;
  pollfd daemon{.fd = fence_->daemon_.get(), .events = POLLIN};
  return poll(&daemon, 1, 0) == 1 && (daemon.revents & (POLLIN | POLLHUP)) != 0;
}

}  // namespace kvloft::client::internal
