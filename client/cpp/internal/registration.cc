#include "client/cpp/internal/registration.h"

#include <fcntl.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/status.h"

namespace kvloft::client::internal {
namespace {

absl::Status Unregistered() { return InvalidArgument("the memory has been unregistered"); }

v1::UnregisterMemoryRequest UnregisterRequest(const Binding& binding) {
  v1::UnregisterMemoryRequest request;
  request.set_attachment(binding.attachment);
  request.set_memory(binding.memory);
  return request;
}

void Encode(const CudaRegion& cuda, v1::Region& message) {
  message.mutable_cuda_ipc()->set_handle(cuda.handle.data(), cuda.handle.size());
  message.mutable_cuda_ipc()->set_gpu_uuid(cuda.gpu_uuid.data(), cuda.gpu_uuid.size());
  message.set_offset_bytes(cuda.offset_bytes);
  message.set_size_bytes(cuda.size_bytes);
}

void Encode(const Layout& layout, v1::Layout& message) {
  message.set_blocks_per_chunk(layout.blocks_per_chunk);
  message.set_block_count(layout.block_count);
  for (const Piece& piece : layout.pieces) {
    v1::Piece& encoded = *message.add_pieces();
    encoded.set_region(piece.region);
    encoded.set_offset_bytes(piece.offset_bytes);
    encoded.set_block_stride_bytes(piece.block_stride_bytes);
    encoded.set_size_bytes(piece.size_bytes);
    encoded.set_part_offset_bytes(piece.part_offset_bytes);
    encoded.set_repeat(piece.repeat);
    encoded.set_repeat_stride_bytes(piece.repeat_stride_bytes);
    encoded.set_part_stride_bytes(piece.part_stride_bytes);
    encoded.set_load_only(piece.load_only);
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Registration>> Registration::Create(
    std::shared_ptr<const OpenedNamespace> opened, const std::vector<Region>& regions,
    const std::vector<Layout>& layouts, absl::Duration timeout) {
  auto registration = std::make_shared<Registration>(std::move(opened), timeout);
  v1::RegisterMemoryRequest& request = registration->request_;
  request.set_namespace_id(registration->namespace_id());
  std::vector<int> callers_descriptors;
  for (const Region& region : regions) {
    if (region.index() != regions[0].index()) {
      return InvalidArgument("kinds of region are mixed; register each kind on its own");
    }
    if (const auto* host = std::get_if<HostRegion>(&region)) {
      KVLOFT_RETURN_IF_ERROR(registration->AddHostRegion(*host, callers_descriptors));
    } else if (const auto* vmm = std::get_if<CudaVmmRegion>(&region)) {
      KVLOFT_RETURN_IF_ERROR(registration->AddVmmRegion(*vmm, callers_descriptors));
    } else {
      Encode(std::get<CudaRegion>(region), *request.add_regions());
    }
  }
  for (const Layout& layout : layouts) Encode(layout, *request.add_layouts());
  return registration;
}

absl::Status Registration::AddHostRegion(const HostRegion& host,
                                         std::vector<int>& callers_descriptors) {
  // Regions of one file share a descriptor, so that the daemon maps the file once.
  const size_t index =
      std::ranges::find(callers_descriptors, host.fd) - callers_descriptors.begin();
  if (index == callers_descriptors.size()) {
    KVLOFT_RETURN_IF_ERROR(AddDescriptor(host.fd, callers_descriptors));
  }
  v1::Region& message = *request_.add_regions();
  message.mutable_host()->set_descriptor_index(index);
  message.set_offset_bytes(host.offset_bytes);
  message.set_size_bytes(host.size_bytes);
  return absl::OkStatus();
}

absl::Status Registration::AddVmmRegion(const CudaVmmRegion& vmm,
                                        std::vector<int>& callers_descriptors) {
  uint64_t held_bytes = 0;
  for (const CudaVmmRegion::Allocation& each : vmm.allocations) held_bytes += each.size_bytes;
  if (vmm.offset_bytes > held_bytes || vmm.size_bytes > held_bytes - vmm.offset_bytes) {
    return InvalidArgument("region ", request_.regions_size(),
                           " runs past the end of its allocations' ", held_bytes, " bytes");
  }
  // Regions that lie in the same allocations share them.
  const auto found = std::ranges::search(callers_descriptors, vmm.allocations, {}, {},
                                         &CudaVmmRegion::Allocation::fd);
  const auto& sizes = request_.allocation_bytes();
  const uint64_t before_bytes = std::accumulate(
      sizes.begin(), sizes.begin() + (found.begin() - callers_descriptors.begin()), uint64_t{0});
  if (found.empty()) {
    for (const CudaVmmRegion::Allocation& each : vmm.allocations) {
      KVLOFT_RETURN_IF_ERROR(AddDescriptor(each.fd, callers_descriptors));
      request_.add_allocation_bytes(each.size_bytes);
    }
  }
  v1::Region& message = *request_.add_regions();
  message.mutable_cuda_vmm()->set_gpu_uuid(vmm.gpu_uuid.data(), vmm.gpu_uuid.size());
  message.set_offset_bytes(before_bytes + vmm.offset_bytes);
  message.set_size_bytes(vmm.size_bytes);
  return absl::OkStatus();
}

absl::Status Registration::AddDescriptor(int fd, std::vector<int>& callers_descriptors) {
  UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (!copy.valid()) {
    const absl::Status error = ErrnoError("cannot use descriptor ", fd);
    return InvalidArgument("region ", request_.regions_size(), ": ", error.message());
  }
  callers_descriptors.push_back(fd);
  MutexLock lock(mutex_);
  descriptors_->push_back(std::move(copy));
  return absl::OkStatus();
}

Registration::~Registration() {
  if (const std::shared_ptr<Session> session = session_.lock()) {
    session->channel().Send(UnregisterRequest(binding_), Deadline(timeout_));
  }
}

std::optional<Binding> Registration::FindBinding(const std::shared_ptr<Session>& session) {
  MutexLock lock(mutex_);
  if (session_.lock() != session) return std::nullopt;
  return binding_;
}

absl::StatusOr<Binding> Registration::Bind(const std::shared_ptr<Session>& session,
                                           Deadline deadline) {
  std::shared_ptr<const std::vector<UniqueFd>> owned;
  {
    MutexLock lock(mutex_);
    owned = descriptors_;
  }
  if (owned == nullptr) return Unregistered();
  KVLOFT_RETURN_IF_ERROR(session->EnsureOpen(*namespace_, deadline));
  if (std::optional<Binding> bound = FindBinding(session)) return *std::move(bound);

  Binding binding;
  KVLOFT_ASSIGN_OR_RETURN(binding.attachment, session->Attach(deadline));
  KVLOFT_ASSIGN_OR_RETURN(binding.fence, session->OpenFence(deadline));
  v1::RegisterMemoryRequest request = request_;
  request.set_attachment(binding.attachment);
  std::vector<int> descriptors(owned->size());
  std::ranges::transform(*owned, descriptors.begin(), &UniqueFd::get);
  KVLOFT_ASSIGN_OR_RETURN(binding.memory, session->Register(request, descriptors, deadline));

  MutexLock lock(mutex_);
  if (descriptors_ == nullptr) {
    session->channel().Send(UnregisterRequest(binding), Deadline(timeout_));
    return Unregistered();
  }
  session_ = session;
  binding_ = binding;
  return binding;
}

absl::Status Registration::Unregister(Deadline deadline) {
  std::shared_ptr<Session> session;
  v1::UnregisterMemoryRequest request;
  std::shared_ptr<std::vector<UniqueFd>> descriptors;  // Closed outside the lock.
  {
    MutexLock lock(mutex_);
    descriptors.swap(descriptors_);
    session = std::exchange(session_, {}).lock();
    request = UnregisterRequest(binding_);
  }
  if (session == nullptr) return absl::OkStatus();
  const absl::Status status = session->channel().Call(request, deadline).status();
  // Either means that the attachment has ended, and its registrations with it.
  return absl::IsNotFound(status) || absl::IsUnavailable(status) ? absl::OkStatus() : status;
}

}  // namespace kvloft::client::internal
