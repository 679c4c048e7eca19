// An engine's allocations from cuMemCreate, mapped side by side. Their memory stays allocated for
// as long as this exists. For one thread, on which the context is current.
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
  // The driver refuses a size that its allocation does not have.
  static absl::StatusOr<std::unique_ptr<VmmMapping>> Create(CudaContext& context,
                                                            const VmmAllocations& allocations);
  VmmMapping(const VmmMapping&) = delete;
  VmmMapping& operator=(const VmmMapping&) = delete;
  ~VmmMapping();

  // For a range that is not empty and lies within the allocations.
  DeviceRegion Region(uint64_t offset_bytes, uint64_t size_bytes) const;

 private:
  VmmMapping(CudaContext& context, CUdeviceptr begin, uint64_t size_bytes)
      : context_(context), driver_(context.driver()), begin_(begin), size_bytes_(size_bytes) {}
  absl::Status Append(int descriptor, uint64_t size_bytes);

  CudaContext& context_;
  const CudaDriver& driver_;
  const CUdeviceptr begin_;
  const uint64_t size_bytes_;
  std::vector<CUdeviceptr> ends_;  // Of the allocations that are mapped.
};

}  // namespace kvloft
