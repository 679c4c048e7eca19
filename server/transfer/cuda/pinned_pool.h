// Registers the pool with the CUDA driver, so that GPUs can reach it by DMA. A large pool takes
// minutes, so it goes slab by slab while the daemon serves. Any thread may call it.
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
  // No copy may be under way, and every context that was passed in must still exist.
  ~PinnedPool();

  // Pins whatever no copy has asked for yet.
  void PinInBackground(CudaContext& context);

  // The stretch that holds `host`, pinned first if it is a slab that can be. `context` is current.
  // It takes no lock once the slab is pinned.
  HostStretch Prepare(CudaContext& context, const std::byte* host);

  // A copy calls the first before it prepares its stretches, and the second once it has ended. The
  // first waits while a slab is about to be unpinned.
  void BeginCopy();
  void EndCopy();
  // See CudaIpc. Copies that need the slab wait for `work`, and the others only for those under
  // way.
  absl::Status WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work);

 private:
  enum class State { kUntried, kChanging, kPinned, kPageable };
  struct Slab {
    std::atomic<State> state = State::kUntried;
    CudaContext* owner = nullptr;  // A portable registration still ends with its context.
  };

  Bytes SlabBytes(size_t index) const { return pool_.subspan(index * kSlabBytes, kSlabBytes); }
  absl::Status Register(CudaContext& context, Bytes slab);
  bool Pin(CudaContext& context, size_t index);
  std::optional<State> BeginChange(size_t index);
  void EndChange(size_t index, State state);

  const Bytes pool_;
  const CudaIpc::FaultIn fault_in_;
  Mutex mutex_;
  CondVar changed_;
  std::vector<Slab> slabs_;  // They change only under the lock.
  int64_t copies_ ABSL_GUARDED_BY(mutex_) = 0;
  bool pausing_ ABSL_GUARDED_BY(mutex_) = false;
  std::atomic<bool> warned_ = false;
  std::atomic<bool> closing_ = false;
  ThreadPool background_{"cuda-pin", 1};
};

}  // namespace kvloft
