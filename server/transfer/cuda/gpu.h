// One GPU: its context, its streams and the engines' allocations that are mapped on it. Any thread
// may call it.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/numa/binding.h"
#include "server/numa/sockets.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_stream.h"
#include "server/transfer/cuda/cuda_ipc.h"
#include "server/transfer/cuda/gpu_stats.h"
#include "server/transfer/cuda/hang_watch.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "server/transfer/cuda/sample_plan.h"

namespace kvloft {

class Gpu {
 public:
  // The constructor creates no context. The first successful Map does, and the context then stays.
  // Destroying it would unpin the pool, and an engine that restarts would have to wait for the
  // pinning again.
  Gpu(const CudaDriver& driver, const CudaDevice& device, PinnedPool& pool, const Sockets& sockets,
      std::optional<CopyWay> forced);
  ~Gpu();

  // These work like CudaIpc::Map. The regions must be on this GPU, and must have passed the checks
  // that need no driver.
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaIpcRegion> regions);
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaVmmRegion> regions,
                                                    const VmmAllocations& allocations);

  // Waits for trials, which use the pool and may outlast the registration that asked for them.
  void JoinTrials() { mapper_.WaitUntilIdle(); }

  // These work like those of CudaIpc. There are no statistics before the first successful Map.
  void Tick(absl::Duration elapsed);
  absl::Status health() const;
  std::optional<GpuStats> stats() const;
  bool WaitForCopies() const;

 private:
  class Memory;
  using Mapped = absl::StatusOr<std::shared_ptr<EngineMemory>>;
  struct Allocation {
    CUdeviceptr begin = 0;
    uint64_t size_bytes = 0;
    uint64_t references = 0;
  };

  Mapped OnMapper(absl::FunctionRef<Mapped()> map);
  // Times the ways for those of the layouts' pieces whose size is new to this GPU. Returns the
  // value of EngineMemory::slow_copy_bytes_per_second.
  absl::StatusOr<double> Prepare(absl::Span<const DeviceRegion> regions,
                                 absl::Span<const Layout> layouts);

  // These run on the mapper thread.
  Mapped MapFirst(absl::FunctionRef<Mapped()> map);
  Mapped MapIpc(absl::Span<const CudaIpcRegion> regions);
  Mapped MapVmm(absl::Span<const CudaVmmRegion> regions, const VmmAllocations& allocations);
  absl::Status Measure(const BytesByShape& shapes);
  absl::StatusOr<Allocation> Open(const std::string& handle);
  void Close(absl::Span<const std::string> handles);

  const CudaDriver& driver_;
  const CudaDevice& device_;
  PinnedPool& pool_;
  const Sockets& sockets_;
  const std::optional<CopyWay> forced_;
  HangWatch trial_watch_;
  mutable Mutex mutex_;
  std::string unmeasured_because_ ABSL_GUARDED_BY(mutex_);
  // The mapper thread sets these three before any Memory exists, and they never change afterwards.
  std::unique_ptr<CudaContext> context_;
  std::unique_ptr<CopyStream> loads_;
  std::unique_ptr<CopyStream> stores_;
  std::atomic<bool> serving_ = false;  // Whether the three above have their final values.
  // It is keyed by IPC handle. Only the mapper thread touches it.
  absl::flat_hash_map<std::string, Allocation> allocations_;
  ThreadPool checkers_{"cuda-check", ChecksumThreadsPerDevice()};
  // The mapper is a single thread, so that closing a handle and reopening it cannot be reordered.
  ThreadPool mapper_{"cuda-map", 1};
};

}  // namespace kvloft
