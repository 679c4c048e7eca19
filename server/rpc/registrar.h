// Maps an engine's memory and registers it with the cache. Any thread may call it.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/unique_fd.h"
#include "kvloft/v1/kvloft.pb.h"
#include "server/cache/cache.h"
#include "server/transfer/cuda/cuda_ipc.h"

namespace kvloft {

class Registrar {
 public:
  // `cuda` may be null.
  Registrar(Cache& cache, Workers& copy_workers, CudaIpc* cuda)
      : cache_(cache), copy_workers_(copy_workers), cuda_(cuda) {}

  // Waits for the kernel or the CUDA driver, so it is not for an RPC thread or a copy worker.
  absl::StatusOr<MemoryId> Register(const v1::RegisterMemoryRequest& request,
                                    absl::Span<const UniqueFd> descriptors) const;

 private:
  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(const v1::RegisterMemoryRequest& request,
                                                    absl::Span<const UniqueFd> descriptors) const;

  Cache& cache_;
  Workers& copy_workers_;
  CudaIpc* const cuda_;
};

}  // namespace kvloft
