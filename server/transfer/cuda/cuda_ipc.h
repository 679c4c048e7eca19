// Engine memory on a GPU. It is opened through CUDA IPC handles or exported file descriptors, and
// copied by DMA. Any thread may call it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/mapping.h"
#include "common/size.h"
#include "common/unique_fd.h"
#include "server/numa/sockets.h"
#include "server/transfer/cuda/copy_ways.h"
#include "server/transfer/cuda/gpu_stats.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// The message Region of kvloft.proto, not yet validated. Map checks every field.
struct CudaIpcRegion {
  std::string handle;
  std::string gpu_uuid;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

struct CudaVmmRegion {
  std::string gpu_uuid;
  uint64_t offset_bytes = 0;
  uint64_t size_bytes = 0;
};

// Allocations from cuMemCreate. The regions' offsets treat them as one contiguous range.
struct VmmAllocations {
  absl::Span<const UniqueFd> descriptors;
  absl::Span<const uint64_t> sizes_bytes;
};

class CudaIpc {
 public:
  // The pool is pinned (page-locked for DMA) in slabs. They are small enough that a copy which must
  // wait for its slab is not delayed for long.
  static constexpr uint64_t kSlabBytes = 64 * kMiB;

  // Allocates the final pages of a part of the pool, before they are pinned.
  using FaultIn = std::function<absl::Status(Bytes)>;

  // The constructor does not touch CUDA. The first Map loads the driver, and starts pinning `pool`
  // in the background. `pool` must outlive this object. Unless a way is `forced`, each GPU's ways
  // are timed.
  CudaIpc(Bytes pool, FaultIn fault_in, Sockets sockets, std::optional<CopyWay> forced = {});
  // Every EngineMemory that Map returned must be gone by now, so destroy the cache first.
  ~CudaIpc();

  // Blocks on the driver, for seconds on the first use of a GPU, so do not call it on an RPC
  // thread. Returns InvalidArgument if the regions are wrong or their GPU is not visible here, and
  // FailedPrecondition if there is no usable driver or the GPU has failed.
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaIpcRegion> regions);
  // The descriptors may be closed afterwards.
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaVmmRegion> regions,
                                                    const VmmAllocations& allocations);

  // Runs `work`, which may replace the pages of one slab, while the slab is unpinned and no copy
  // uses it. If that cannot be arranged, it returns the reason. Only one thread at a time may call
  // it.
  absl::Status WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work);

  // Tells the watch for hung copies that `elapsed` has passed. It may fail copies that wait behind
  // a hung one, so call it with no lock held. These three never block on the driver.
  void Tick(absl::Duration elapsed);
  // Returns an error while a copy hangs, and from a GPU's failure until a restart.
  absl::Status health() const;
  // Describes each GPU that is served, in the order of their UUIDs.
  std::vector<GpuStats> Stats() const;

  // Blocks until the copies in flight have ended. Returns false as soon as one hangs, which takes
  // calls to Tick on another thread.
  bool WaitForCopies() const;

 private:
  class Gpus;
  const std::unique_ptr<Gpus> gpus_;
};

}  // namespace kvloft
