#include "server/rpc/registrar.h"

#include <vector>

#include "common/status.h"
#include "server/rpc/messages.h"
#include "server/transfer/host_memory.h"

namespace kvloft {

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
  std::vector<CudaIpcRegion> gpu;
  for (const v1::Region& region : request.regions()) {
    if (region.has_host()) {
      host.push_back(
          {region.host().descriptor_index(), region.offset_bytes(), region.size_bytes()});
    } else if (region.has_cuda_ipc()) {
      gpu.push_back({region.cuda_ipc().handle(), region.cuda_ipc().gpu_uuid(),
                     region.offset_bytes(), region.size_bytes()});
    } else {
      return InvalidArgument("region ", host.size() + gpu.size(),
                             " has no kind; set host or cuda_ipc");
    }
  }
  if (host.empty() && gpu.empty()) return InvalidArgument("regions is empty; name at least one");
  if (!host.empty() && !gpu.empty()) {
    return InvalidArgument("regions mixes host and CUDA memory; register each kind by itself");
  }
  if (!gpu.empty()) {
    if (cuda_ == nullptr) return absl::FailedPreconditionError("this daemon does not use CUDA");
    return cuda_->Map(gpu);
  }
  if (descriptors.empty()) {
    return InvalidArgument(
        "host regions came without descriptors; send the request and its memfds through the "
        "descriptor socket, whose path is the gRPC socket's with \".fd\" added");
  }
  return MapHostMemory(descriptors, host, copy_workers_);
}

}  // namespace kvloft
