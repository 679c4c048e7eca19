#include "server/rpc/services/registrar.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/file_io.h"
#include "common/status.h"
#include "server/rpc/messages.h"

namespace kvloft {
namespace {

constexpr size_t kMaxReasonBytes = 512;
constexpr uint64_t kMaxMappings = 16384;
constexpr uint64_t kMaxMappedBytes = uint64_t{16} << 40;

uint64_t TotalBytes(absl::Span<const UniqueFd> descriptors) {
  uint64_t total_bytes = 0;
  for (const UniqueFd& descriptor : descriptors) {
    total_bytes += std::min(FileSize(descriptor.get()).value_or(0), kMaxMappedBytes + 1);
  }
  return total_bytes;
}

}  // namespace

Registrar::Registrar(Cache& cache, ThreadPool& copy_workers, CudaIpc* cuda)
    : cache_(cache),
      copy_workers_(copy_workers),
      cuda_(cuda),
      mappings_(kMaxMappings, "files of shared memory", "use fewer and larger ones"),
      mapped_bytes_(kMaxMappedBytes, "bytes of shared memory", "unregister some") {}

absl::StatusOr<v1::RegisterMemoryResponse> Registrar::Register(
    const std::string& tenant, const v1::RegisterMemoryRequest& request,
    absl::Span<const UniqueFd> descriptors) {
  KVLOFT_ASSIGN_OR_RETURN(const AttachmentId attachment, ReadAttachmentId(request.attachment()));
  KVLOFT_ASSIGN_OR_RETURN(const NamespaceId namespace_id, ReadNamespaceId(request.namespace_id()));
  Mapped memory = Map(tenant, request, descriptors);
  if (!memory.ok()) {
    cache_.RecordError(attachment, memory.status(), tenant);
    return memory.status();
  }
  KVLOFT_ASSIGN_OR_RETURN(
      const MemoryId id,
      cache_.RegisterMemory(attachment, namespace_id, *memory, ReadLayouts(request), tenant));
  v1::RegisterMemoryResponse response;
  response.set_memory(static_cast<uint64_t>(id));
  response.set_slow_copy_bytes_per_second((*memory)->slow_copy_bytes_per_second());
  return response;
}

Registrar::Mapped Registrar::Map(const std::string& tenant,
                                 const v1::RegisterMemoryRequest& request,
                                 absl::Span<const UniqueFd> descriptors) {
  std::vector<HostRegion> host;
  std::vector<CudaIpcRegion> ipc;
  std::vector<CudaVmmRegion> vmm;
  for (const v1::Region& region : request.regions()) {
    if (region.has_host()) {
      host.push_back(
          {region.host().descriptor_index(), region.offset_bytes(), region.size_bytes()});
    } else if (region.has_cuda_ipc()) {
      ipc.push_back({region.cuda_ipc().handle(), region.cuda_ipc().gpu_uuid(),
                     region.offset_bytes(), region.size_bytes()});
    } else if (region.has_cuda_vmm()) {
      vmm.push_back({region.cuda_vmm().gpu_uuid(), region.offset_bytes(), region.size_bytes()});
    } else {
      return InvalidArgument("region ", host.size() + ipc.size() + vmm.size(),
                             " has no kind; set host, cuda_ipc or cuda_vmm");
    }
  }
  if (request.regions().empty()) return InvalidArgument("regions is empty; name at least one");
  if (std::max({host.size(), ipc.size(), vmm.size()}) < host.size() + ipc.size() + vmm.size()) {
    return InvalidArgument("regions mixes kinds of memory; register each kind by itself");
  }
  if (ipc.empty() && descriptors.empty()) {
    return InvalidArgument(
        "the regions came without descriptors; send the request and its descriptors through the "
        "descriptor socket, whose path is the gRPC socket's with \".fd\" added");
  }
  if (!host.empty()) {
    return MapHost(tenant, descriptors, host, request.staging_reason().substr(0, kMaxReasonBytes));
  }
  if (cuda_ == nullptr) return absl::FailedPreconditionError("this daemon does not use CUDA");
  if (ipc.empty()) return cuda_->Map(vmm, {descriptors, request.allocation_bytes()});
  KVLOFT_ASSIGN_OR_RETURN(auto handles, ClaimHandles(tenant, ipc));
  KVLOFT_ASSIGN_OR_RETURN(auto memory, cuda_->Map(ipc));
  return WithPermits(std::move(memory), std::move(handles));
}

Registrar::Mapped Registrar::MapHost(const std::string& tenant,
                                     absl::Span<const UniqueFd> descriptors,
                                     absl::Span<const HostRegion> regions,
                                     std::string staging_reason) {
  const uint64_t size_bytes = TotalBytes(descriptors);
  KVLOFT_ASSIGN_OR_RETURN(auto mappings, mappings_.Take(tenant, descriptors.size()));
  KVLOFT_ASSIGN_OR_RETURN(auto bytes, mapped_bytes_.Take(tenant, size_bytes));
  KVLOFT_ASSIGN_OR_RETURN(
      auto memory, MapHostMemory(descriptors, regions, copy_workers_, std::move(staging_reason)));
  if (TotalBytes(descriptors) != size_bytes) {
    return InvalidArgument("the shared memory grew while it was being mapped; register it again");
  }
  return WithPermits(std::move(memory), std::move(mappings), std::move(bytes));
}

absl::StatusOr<Registrar::HandleClaims> Registrar::ClaimHandles(
    const std::string& tenant, absl::Span<const CudaIpcRegion> regions) {
  auto claims = std::make_shared<HandleClaims::element_type>();
  MutexLock lock(mutex_);
  absl::erase_if(handles_, [](const auto& entry) { return entry.second.expired(); });
  for (const CudaIpcRegion& region : regions) {
    std::weak_ptr<const std::string>& known = handles_[region.handle];
    std::shared_ptr<const std::string> owner = known.lock();
    if (owner == nullptr) known = owner = std::make_shared<const std::string>(tenant);
    if (*owner != tenant) {
      return absl::PermissionDeniedError("a handle names another tenant's memory; send your own");
    }
    claims->push_back(std::move(owner));
  }
  return claims;
}

}  // namespace kvloft
