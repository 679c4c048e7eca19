// An engine's allocations from cuMemCreate, mapped into one contiguous range with CUDA's virtual
// memory management (VMM) API. Their memory stays allocated while this object exists. Only one
// thread may use it, and the context must be current there.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "server/transfer/cuda/context.h"
#include "server/transfer/cuda/copy_stream.h"
#include "server/transfer/cuda/cuda_ipc.h"

namespace kvloft {

class VmmMapping {
 public:
  // The driver rejects a size that differs from the real size of its allocation.
  static absl::StatusOr<std::unique_ptr<VmmMapping>> Create(CudaContext& context,
                                                            const VmmAllocations& allocations);
  VmmMapping(const VmmMapping&) = delete;
  VmmMapping& operator=(const VmmMapping&) = delete;
  ~VmmMapping();

  // The range must not be empty, and must lie within the allocations.
  DeviceRegion Region(uint64_t offset_bytes, uint64_t size_bytes) const;

 private:
  VmmMapping(CudaContext& context, CUdeviceptr begin, uint64_t size_bytes)
      : context_(context), driver_(context.driver()), begin_(begin), size_bytes_(size_bytes) {}
  absl::Status Append(int descriptor, uint64_t size_bytes);

  CudaContext& context_;
  const CudaDriver& driver_;
  const CUdeviceptr begin_;
  const uint64_t size_bytes_;
  std::vector<CUdeviceptr> ends_;  // The end address of each allocation that is mapped.
};

}  // namespace kvloft
