// Engine memory on a GPU, opened through IPC handles or descriptors and copied by DMA. Any thread
// may call it.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/mapping.h"
#include "common/size.h"
#include "common/unique_fd.h"
#include "server/numa/sockets.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// The message Region of kvloft.proto, as it arrived: Map checks every field.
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

// Allocations from cuMemCreate, which the regions take to lie side by side.
struct VmmAllocations {
  absl::Span<const UniqueFd> descriptors;
  absl::Span<const uint64_t> sizes_bytes;
};

class CudaIpc {
 public:
  // The pool is pinned in slabs, which are small enough that a copy which has to wait for its own
  // is not held up for long.
  static constexpr uint64_t kSlabBytes = 64 * kMiB;

  // Gives a part of the pool the pages that it is to keep, before they are pinned.
  using FaultIn = std::function<absl::Status(Bytes)>;

  // Does not touch CUDA: the first Map loads the driver, and starts pinning `pool` in the
  // background. `pool` must outlive this object.
  CudaIpc(Bytes pool, FaultIn fault_in, Sockets sockets);
  // Every EngineMemory that Map returned must be gone by now, so destroy the cache first.
  ~CudaIpc();

  // Waits for the driver, for seconds on the first use of a GPU, so it is not for an RPC thread.
  // InvalidArgument if the regions are wrong or their GPU is not visible here, and
  // FailedPrecondition if there is no usable driver or the GPU has failed.
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaIpcRegion> regions);
  // The descriptors may be closed afterwards.
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(absl::Span<const CudaVmmRegion> regions,
                                                    const VmmAllocations& allocations);

  // Runs `work`, which may replace the pages of one slab, while no GPU has them pinned or copies to
  // or from them. Otherwise it says what is in the way. One thread at a time.
  absl::Status WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work);

  // An error once a GPU is out of service, which only a restart mends. Never waits for the driver.
  absl::Status health() const;

 private:
  class Gpus;
  const std::unique_ptr<Gpus> gpus_;
};

}  // namespace kvloft
