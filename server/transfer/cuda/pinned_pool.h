// Pins the pool by registering it with the CUDA driver, so that GPUs can reach it by DMA. A large
// pool takes minutes, so it is pinned slab by slab while the daemon serves. Any thread may call it.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "common/mapping.h"
#include "common/mutex.h"
#include "common/size.h"
#include "common/thread_pool.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_plan.h"
#include "server/transfer/cuda/cuda_ipc.h"

namespace kvloft {

class PinnedPool {
 public:
  static constexpr uint64_t kSlabBytes = CudaIpc::kSlabBytes;

  PinnedPool(Bytes pool, CudaIpc::FaultIn fault_in);
  // No copy may be in flight, and every context that was passed in must still exist.
  ~PinnedPool();

  // Pins, on a background thread, every slab that no copy has needed yet.
  void PinInBackground(CudaContext& context);
  // Runs `work` while that thread begins no slab. Pinning may hold up the driver's other calls,
  // which would spoil a measurement.
  void WithoutBackgroundPinning(absl::FunctionRef<void()> work);

  // Returns the stretch that contains `host`. If that is a slab of the pool, it first tries to pin
  // it. `context` must be current. Once the slab is pinned, the call takes no lock.
  HostStretch Prepare(CudaContext& context, const std::byte* host);

  // Each copy calls BeginCopy before Prepare, and EndCopy when it has finished. BeginCopy blocks
  // while a slab is about to be unpinned.
  void BeginCopy();
  void EndCopy();
  // Implements CudaIpc::WhileUnpinned. Copies that need the slab wait for `work`. The others wait
  // only for the copies that were in flight.
  absl::Status WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work);

 private:
  enum class State { kUntried, kChanging, kPinned, kPageable };
  struct Slab {
    std::atomic<State> state = State::kUntried;
    // The context that pinned it. Even a portable registration ends with its context.
    CudaContext* owner = nullptr;
  };

  Bytes SlabBytes(size_t index) const { return pool_.subspan(index * kSlabBytes, kSlabBytes); }
  absl::Status Register(CudaContext& context, Bytes slab);
  bool Pin(CudaContext& context, size_t index);
  std::optional<State> BeginChange(size_t index);
  void EndChange(size_t index, State state);

  const Bytes pool_;
  const CudaIpc::FaultIn fault_in_;
  Mutex mutex_{LockRank::kCuda};
  CondVar changed_;
  // Their states can be read at any time, but change only under `mutex_`.
  std::vector<Slab> slabs_;
  int64_t copies_ ABSL_GUARDED_BY(mutex_) = 0;
  bool pausing_ ABSL_GUARDED_BY(mutex_) = false;
  int holding_background_ ABSL_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> warned_ = false;
  std::atomic<bool> closing_ = false;
  ThreadPool background_{"cuda-pin", 1};
};

}  // namespace kvloft
