// Maps an engine's memory and registers it with the cache. Any thread may call it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "common/unique_fd.h"
#include "kvloft/v1/kvloft.pb.h"
#include "server/cache/cache.h"
#include "server/transfer/cuda/cuda_ipc.h"
#include "server/transfer/host_memory.h"

namespace kvloft {

class Registrar {
 public:
  // `cuda` may be null, and GPU memory is then refused.
  Registrar(Cache& cache, ThreadPool& copy_workers, CudaIpc* cuda);

  // It blocks on the kernel or the CUDA driver, so do not call it on an RPC thread or a copy
  // worker.
  absl::StatusOr<v1::RegisterMemoryResponse> Register(const std::string& tenant,
                                                      const v1::RegisterMemoryRequest& request,
                                                      absl::Span<const UniqueFd> descriptors);

 private:
  // One reference to the owning tenant for each handle. A handle is free once its last one is gone.
  using HandleClaims = std::shared_ptr<std::vector<std::shared_ptr<const std::string>>>;
  using Mapped = absl::StatusOr<std::shared_ptr<EngineMemory>>;

  Mapped Map(const std::string& tenant, const v1::RegisterMemoryRequest& request,
             absl::Span<const UniqueFd> descriptors);
  Mapped MapHost(const std::string& tenant, absl::Span<const UniqueFd> descriptors,
                 absl::Span<const HostRegion> regions, std::string staging_reason);
  absl::StatusOr<HandleClaims> ClaimHandles(const std::string& tenant,
                                            absl::Span<const CudaIpcRegion> regions);

  Cache& cache_;
  ThreadPool& copy_workers_;
  CudaIpc* const cuda_;
  // These limits exist because the daemon could allocate nothing once it ran out of mappings or of
  // address space.
  FairLimiter mappings_;
  FairLimiter mapped_bytes_;
  Mutex mutex_;
  // The tenant that owns each CUDA IPC handle in use. Unlike a descriptor, a handle could be
  // guessed by another tenant.
  absl::flat_hash_map<std::string, std::weak_ptr<const std::string>> handles_
      ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
