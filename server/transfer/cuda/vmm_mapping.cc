#include "server/transfer/cuda/vmm_mapping.h"

#include <algorithm>
#include <numeric>

#include "absl/memory/memory.h"
#include "common/log.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft {
namespace {

// Works like CudaContext::Check, but an error that the request may have caused becomes
// InvalidArgument with `advice`.
absl::Status CheckRequest(CudaContext& context, CUresult result, absl::string_view what,
                          absl::string_view advice) {
  absl::Status status = context.Check(result, what);
  if (status.ok() || IsSticky(result) || result == CUDA_ERROR_OUT_OF_MEMORY) return status;
  return InvalidArgument(advice, ": ", status.message());
}

}  // namespace

absl::StatusOr<std::unique_ptr<VmmMapping>> VmmMapping::Create(CudaContext& context,
                                                               const VmmAllocations& allocations) {
  const CudaDriver& driver = context.driver();
  const absl::Span<const uint64_t> sizes = allocations.sizes_bytes;
  const uint64_t size_bytes = std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
  CUdeviceptr begin = 0;
  KVLOFT_RETURN_IF_ERROR(
      CheckRequest(context, driver.mem_address_reserve(&begin, size_bytes, 0, 0, 0),
                   "cuMemAddressReserve", "the sizes must be those that cuMemCreate was given"));
  auto mapping = absl::WrapUnique(new VmmMapping(context, begin, size_bytes));
  for (size_t i = 0; i < sizes.size(); ++i) {
    KVLOFT_RETURN_IF_ERROR(
        WithContext(absl::StrCat("descriptor ", i),
                    mapping->Append(allocations.descriptors[i].get(), sizes[i])));
  }
  const CUmemAccessDesc access{.location = {CU_MEM_LOCATION_TYPE_DEVICE, context.device().device},
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  KVLOFT_RETURN_IF_ERROR(CheckRequest(context, driver.mem_set_access(begin, size_bytes, &access, 1),
                                      "cuMemSetAccess",
                                      "the allocations must be on the GPU that gpu_uuid names"));
  return mapping;
}

VmmMapping::~VmmMapping() {
  absl::Status status;
  CUdeviceptr begin = begin_;
  for (const CUdeviceptr end : ends_) {
    status.Update(context_.Check(driver_.mem_unmap(begin, end - begin), "cuMemUnmap"));
    begin = end;
  }
  status.Update(context_.Check(driver_.mem_address_free(begin_, size_bytes_), "cuMemAddressFree"));
  if (!status.ok()) {
    LogError(FormatSize(begin - begin_), " of ", FormatGpuUuid(context_.device().uuid),
             " may stay allocated until kvloft restarts: ", status.message());
  }
}

DeviceRegion VmmMapping::Region(uint64_t offset_bytes, uint64_t size_bytes) const {
  const CUdeviceptr begin = begin_ + offset_bytes;
  return {begin,
          {std::ranges::upper_bound(ends_, begin),
           std::ranges::lower_bound(ends_, begin + size_bytes) + 1}};
}

absl::Status VmmMapping::Append(int descriptor, uint64_t size_bytes) {
  CUmemGenericAllocationHandle handle = 0;
  // The driver takes the descriptor's number in place of a pointer.
  void* shared = reinterpret_cast<void*>(static_cast<intptr_t>(descriptor));
  KVLOFT_RETURN_IF_ERROR(CheckRequest(
      context_,
      driver_.mem_import_from_shareable_handle(&handle, shared,
                                               CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
      "cuMemImportFromShareableHandle", "it must come from cuMemExportToShareableHandle"));
  const CUdeviceptr begin = ends_.empty() ? begin_ : ends_.back();
  const CUresult mapped = driver_.mem_map(begin, size_bytes, 0, handle, 0);
  if (mapped == CUDA_SUCCESS) ends_.push_back(begin + size_bytes);
  // After the release, only the mapping holds a reference to the memory.
  const CUresult released = driver_.mem_release(handle);
  KVLOFT_RETURN_IF_ERROR(
      CheckRequest(context_, mapped, "cuMemMap",
                   absl::StrCat("its allocation must have ", size_bytes, " bytes")));
  return context_.Check(released, "cuMemRelease");
}

}  // namespace kvloft
