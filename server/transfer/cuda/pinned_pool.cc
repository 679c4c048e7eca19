#include "server/transfer/cuda/pinned_pool.h"

#include <limits>
#include <utility>

#include "common/log.h"
#include "common/status.h"

namespace kvloft {

PinnedPool::PinnedPool(Bytes pool, CudaIpc::FaultIn fault_in)
    : pool_(pool),
      fault_in_(std::move(fault_in)),
      slabs_((pool.size() + kSlabBytes - 1) / kSlabBytes) {}

PinnedPool::~PinnedPool() {
  closing_ = true;
  background_.WaitUntilIdle();
  for (size_t index = 0; index < slabs_.size(); ++index) {
    const Slab& slab = slabs_[index];
    if (slab.state == State::kPinned && slab.owner->MakeCurrent().ok()) {
      slab.owner->driver().mem_host_unregister(SlabBytes(index).data());
    }
  }
}

void PinnedPool::PinInBackground(CudaContext& context) {
  background_.Post([this, &context] {
    if (!context.MakeCurrent().ok()) return;
    for (size_t index = 0; index < slabs_.size() && !closing_ && context.health().ok(); ++index) {
      Pin(context, index);
    }
  });
}

HostStretch PinnedPool::Prepare(CudaContext& context, const std::byte* host) {
  const auto address = reinterpret_cast<uintptr_t>(host);
  const auto pool = reinterpret_cast<uintptr_t>(pool_.data());
  if (address < pool) return {host, pool - address};
  if (address - pool >= pool_.size()) {
    return {host, std::numeric_limits<uintptr_t>::max() - address};
  }
  const size_t index = (address - pool) / kSlabBytes;
  const Bytes slab = SlabBytes(index);
  return {slab.data(), slab.size(), Pin(context, index)};
}

absl::Status PinnedPool::Register(CudaContext& context, Bytes slab) {
  // This also keeps that time out of the driver's locks, and turns a full tmpfs into an error.
  KVLOFT_RETURN_IF_ERROR(fault_in_(slab));
  return context.Check(
      context.driver().mem_host_register(slab.data(), slab.size(), CU_MEMHOSTREGISTER_PORTABLE),
      "cuMemHostRegister");
}

// A slab that failed is not tried again, because a copy may be using it as pageable memory. The
// exception is a failed context, which copies nothing, and says nothing about the slab.
bool PinnedPool::Pin(CudaContext& context, size_t index) {
  if (slabs_[index].state == State::kPinned) return true;
  {
    MutexLock lock(mutex_);
    while (slabs_[index].state == State::kPinning) settled_.Wait(mutex_);
    if (slabs_[index].state != State::kUntried) return slabs_[index].state == State::kPinned;
    slabs_[index].owner = &context;
    slabs_[index].state = State::kPinning;
  }
  const absl::Status status = Register(context, SlabBytes(index));
  State state = State::kPinned;
  if (!status.ok()) state = context.health().ok() ? State::kPageable : State::kUntried;
  if (state == State::kPageable && !warned_.exchange(true)) {
    LogWarning("cannot pin the pool at ", FormatSize(index * kSlabBytes),
               ", so GPU copies there are slower; keep --memory-path on tmpfs, or "
               "lower --memory: ",
               status.message());
  }
  MutexLock lock(mutex_);
  slabs_[index].state = state;
  settled_.SignalAll();
  return status.ok();
}

}  // namespace kvloft
