#include "server/rpc/registrar.h"

#include <algorithm>
#include <vector>

#include "common/status.h"
#include "server/rpc/messages.h"
#include "server/transfer/host_memory.h"

namespace kvloft {
namespace {

constexpr size_t kMaxReasonBytes = 512;

}  // namespace

absl::StatusOr<MemoryId> Registrar::Register(const v1::RegisterMemoryRequest& request,
                                             absl::Span<const UniqueFd> descriptors) const {
  KVLOFT_ASSIGN_OR_RETURN(const AttachmentId attachment, ReadAttachmentId(request.attachment()));
  KVLOFT_ASSIGN_OR_RETURN(const NamespaceId namespace_id, ReadNamespaceId(request.namespace_id()));
  absl::StatusOr<std::shared_ptr<EngineMemory>> memory = Map(request, descriptors);
  if (!memory.ok()) {
    cache_.NoteError(attachment, memory.status());
    return memory.status();
  }
  return cache_.RegisterMemory(attachment, namespace_id, *std::move(memory), ReadLayouts(request));
}

absl::StatusOr<std::shared_ptr<EngineMemory>> Registrar::Map(
    const v1::RegisterMemoryRequest& request, absl::Span<const UniqueFd> descriptors) const {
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
    return MapHostMemory(descriptors, host, copy_workers_,
                         request.staging_reason().substr(0, kMaxReasonBytes));
  }
  if (cuda_ == nullptr) return absl::FailedPreconditionError("this daemon does not use CUDA");
  return ipc.empty() ? cuda_->Map(vmm, {descriptors, request.allocation_bytes()}) : cuda_->Map(ipc);
}

}  // namespace kvloft
