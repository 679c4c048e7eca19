#include "server/transfer/cuda/pinned_pool.h"

#include <limits>
#include <utility>

#include "common/clock.h"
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
      {
        MutexLock lock(mutex_);
        while (holding_background_ > 0) changed_.Wait(mutex_);
      }
      Pin(context, index);
    }
  });
}

void PinnedPool::WithoutBackgroundPinning(absl::FunctionRef<void()> work) {
  {
    MutexLock lock(mutex_);
    ++holding_background_;
  }
  work();
  MutexLock lock(mutex_);
  --holding_background_;
  changed_.SignalAll();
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
  // Faulting the pages in first also keeps that time outside the driver's locks, and turns a full
  // tmpfs into an error.
  KVLOFT_RETURN_IF_ERROR(fault_in_(slab));
  return context.Check(
      context.driver().mem_host_register(slab.data(), slab.size(), CU_MEMHOSTREGISTER_PORTABLE),
      "cuMemHostRegister");
}

// A slab that failed to pin is never retried, because a copy may be using it as pageable memory.
// The exception is a failure of the context itself: such a context copies nothing, and its error
// says nothing about the slab.
bool PinnedPool::Pin(CudaContext& context, size_t index) {
  if (slabs_[index].state == State::kPinned) return true;
  {
    MutexLock lock(mutex_);
    while (slabs_[index].state == State::kChanging) changed_.Wait(mutex_);
    if (slabs_[index].state != State::kUntried) return slabs_[index].state == State::kPinned;
    slabs_[index].owner = &context;
    slabs_[index].state = State::kChanging;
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
  EndChange(index, state);
  return status.ok();
}

void PinnedPool::BeginCopy() {
  MutexLock lock(mutex_);
  while (pausing_) changed_.Wait(mutex_);
  ++copies_;
}

void PinnedPool::EndCopy() {
  MutexLock lock(mutex_);
  if (--copies_ == 0 && pausing_) changed_.SignalAll();
}

absl::Status PinnedPool::WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work) {
  const size_t index = (slab.data() - pool_.data()) / kSlabBytes;
  const std::optional<State> former = BeginChange(index);
  if (!former) return absl::UnavailableError("a GPU's copies do not end");
  CudaContext* const owner = *former == State::kPinned ? slabs_[index].owner : nullptr;
  if (owner != nullptr) {
    absl::Status unpinned = owner->MakeCurrent();
    if (unpinned.ok()) {
      unpinned = owner->Check(owner->driver().mem_host_unregister(SlabBytes(index).data()),
                              "cuMemHostUnregister");
    }
    if (!unpinned.ok()) {
      EndChange(index, State::kPinned);
      return unpinned;
    }
  }
  absl::Status status = work();
  EndChange(index, State::kUntried);
  if (owner != nullptr) {
    background_.Post([this, owner, index] {
      if (!closing_ && owner->MakeCurrent().ok()) Pin(*owner, index);
    });
  }
  return status;
}

// Marks the slab as changing at a moment when no copy is in flight, and returns its former state.
// It returns nothing after a short timeout, because one stalled GPU must not stop the others.
std::optional<PinnedPool::State> PinnedPool::BeginChange(size_t index) {
  constexpr absl::Duration kLongestPause = absl::Milliseconds(100);
  const SteadyClock clock;
  const absl::Time deadline = clock.Now() + kLongestPause;
  MutexLock lock(mutex_);
  const auto in_use = [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return copies_ > 0 || slabs_[index].state == State::kChanging;
  };
  pausing_ = true;
  while (in_use() && clock.Now() < deadline) changed_.WaitFor(mutex_, deadline - clock.Now());
  pausing_ = false;
  changed_.SignalAll();
  if (in_use()) return std::nullopt;
  return slabs_[index].state.exchange(State::kChanging);
}

void PinnedPool::EndChange(size_t index, State state) {
  MutexLock lock(mutex_);
  slabs_[index].state = state;
  changed_.SignalAll();
}

}  // namespace kvloft
