// Virtual memory management: allocations without an address, their descriptors, and their mappings.
// Stricter than a GPU in one way: a copy may not span two mappings.
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

constexpr uint64_t kGranuleBytes = uint64_t{2} << 20;

// An exported descriptor is a socket in which this waits, with the memory's file and charge
// attached. Importers only peek, so the memory lasts as long as any copy of the descriptor.
struct Parcel {
  using Descriptors = std::array<int, 2>;

  Physical::Facts facts;
  iovec body{&facts, sizeof facts};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(Descriptors))> control{};
  msghdr message{.msg_iov = &body,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

CUmemGenericAllocationHandle AddHandle(const std::shared_ptr<Physical>& physical) {
  const auto handle = reinterpret_cast<CUmemGenericAllocationHandle>(physical.get());
  ++physical->handles;
  TheDriver().handles[handle] = physical;
  return handle;
}

std::shared_ptr<Physical> PhysicalOf(CUmemGenericAllocationHandle handle) {
  const auto found = TheDriver().handles.find(handle);
  return found == TheDriver().handles.end() ? nullptr : found->second;
}

// -1 unless `location` is a GPU that this process sees.
int GpuAt(const CUmemLocation& location) {
  const std::vector<int>& gpus = TheDriver().gpus;
  const bool known = location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 &&
                     location.id < std::ssize(gpus);
  return known ? gpus[location.id] : -1;
}

bool IsReserved(CUdeviceptr address, uint64_t size_bytes) {
  return std::ranges::any_of(TheDriver().reservations, [&](const auto& reservation) {
    const auto& [begin, reserved_bytes] = reservation;
    return address >= begin && address + size_bytes <= begin + reserved_bytes;
  });
}

bool IsUnmapped(CUdeviceptr address, uint64_t size_bytes) {
  const auto next = TheDriver().allocations.lower_bound(address);
  return AllocationAt(address) == nullptr &&
         (next == TheDriver().allocations.end() || next->first >= address + size_bytes);
}

// Empty unless whole mappings fill the range.
std::vector<std::shared_ptr<Allocation>> MappingsOf(CUdeviceptr address, uint64_t size_bytes) {
  std::vector<std::shared_ptr<Allocation>> mappings;
  for (CUdeviceptr at = address; at != address + size_bytes; at += mappings.back()->size_bytes) {
    const auto mapping = AllocationAt(at);
    if (mapping == nullptr || mapping->physical == nullptr || mapping->address != at) return {};
    mappings.push_back(mapping);
  }
  return mappings;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuMemGetAllocationGranularity(size_t* granule_bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  const Entry entry;
  if (entry.error) return entry.error;
  *granule_bytes = kGranuleBytes;
  return GpuAt(properties->location) < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size_bytes,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  const int gpu = GpuAt(properties->location);
  if (gpu < 0 || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || flags != 0 ||
      size_bytes == 0 || size_bytes % kGranuleBytes != 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (properties->requestedHandleTypes > CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_NOT_SUPPORTED;
  }
  const auto physical = std::make_shared<Physical>();
  physical->facts = {size_bytes, gpu, properties->requestedHandleTypes != CU_MEM_HANDLE_TYPE_NONE};
  physical->file = UniqueFd(memfd_create("cuda-stand-in", MFD_CLOEXEC));
  if (size_bytes > FreeBytes(gpu) || ftruncate(physical->file.get(), size_bytes) != 0) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  physical->charge_lock = HoldCharge(Charge(gpu, size_bytes));
  *handle = AddHandle(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto mapping = AllocationAt(reinterpret_cast<CUdeviceptr>(address));
  if (mapping == nullptr || mapping->physical == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *handle = AddHandle(mapping->physical);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto physical = PhysicalOf(handle);
  if (physical == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (--physical->handles == 0) entry.driver.handles.erase(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shared, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto physical = PhysicalOf(handle);
  if (physical == nullptr || !physical->facts.exportable || flags != 0 ||
      type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Parcel parcel{.facts = physical->facts};
  const Parcel::Descriptors attached{physical->file.get(), physical->charge_lock.get()};
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof attached);
  std::memcpy(CMSG_DATA(header), attached.data(), sizeof attached);
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_DGRAM, 0, ends.data()) != 0) return CUDA_ERROR_OPERATING_SYSTEM;
  const UniqueFd sender(ends[0]);
  if (sendmsg(sender.get(), &parcel.message, 0) < 0) {
    close(ends[1]);
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  *static_cast<int*>(shared) = ends[1];
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shared,
                                        CUmemAllocationHandleType type) {
  const Entry entry;
  if (entry.error) return entry.error;
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_SUPPORTED;
  Parcel parcel;
  const auto descriptor = static_cast<int>(reinterpret_cast<intptr_t>(shared));
  if (recvmsg(descriptor, &parcel.message, MSG_PEEK | MSG_DONTWAIT | MSG_CMSG_CLOEXEC) < 0 ||
      parcel.message.msg_controllen != parcel.control.size()) {
    return CUDA_ERROR_OPERATING_SYSTEM;
  }
  Parcel::Descriptors attached{};
  std::memcpy(attached.data(), CMSG_DATA(CMSG_FIRSTHDR(&parcel.message)), sizeof attached);
  const auto physical = std::make_shared<Physical>();
  physical->facts = parcel.facts;
  physical->file = UniqueFd(attached[0]);
  physical->charge_lock = UniqueFd(attached[1]);
  *handle = AddHandle(physical);
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size_bytes, size_t alignment_bytes,
                             CUdeviceptr /*hint*/, unsigned long long flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  if (size_bytes == 0 || size_bytes % kGranuleBytes != 0 || flags != 0)
    return CUDA_ERROR_INVALID_VALUE;
  if (alignment_bytes > kGranuleBytes) return CUDA_ERROR_NOT_SUPPORTED;  // By the stand-in.
  void* mapped = mmap(nullptr, size_bytes + kGranuleBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapped == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const uint64_t head_bytes = kGranuleBytes - reinterpret_cast<uintptr_t>(mapped) % kGranuleBytes;
  std::byte* begin = static_cast<std::byte*>(mapped) + head_bytes;
  munmap(mapped, head_bytes);
  munmap(begin + size_bytes, kGranuleBytes - head_bytes);
  *address = reinterpret_cast<CUdeviceptr>(begin);
  entry.driver.reservations[*address] = size_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size_bytes) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto found = entry.driver.reservations.find(address);
  if (found == entry.driver.reservations.end() || found->second != size_bytes ||
      !IsUnmapped(address, size_bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  entry.driver.reservations.erase(found);
  munmap(reinterpret_cast<void*>(address), size_bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size_bytes, size_t offset_bytes,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto physical = PhysicalOf(handle);
  if (physical == nullptr || flags != 0 || address % kGranuleBytes != 0 ||
      size_bytes > physical->facts.size_bytes || !IsReserved(address, size_bytes) ||
      !IsUnmapped(address, size_bytes)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (offset_bytes != 0 || size_bytes != physical->facts.size_bytes)
    return CUDA_ERROR_NOT_SUPPORTED;
  void* bytes =
      mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, physical->file.get(), 0);
  if (bytes == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const auto mapping = std::make_shared<Allocation>();
  mapping->context = &entry.driver.contexts[physical->facts.gpu];
  mapping->address = address;
  mapping->size_bytes = size_bytes;
  mapping->bytes = static_cast<std::byte*>(bytes);
  mapping->physical = physical;
  mapping->accessible = false;
  entry.driver.allocations[address] = mapping;
  return CUDA_SUCCESS;
}

// The stand-in's GPUs are no peers, so each can reach only its own memory.
CUresult cuMemSetAccess(CUdeviceptr address, size_t size_bytes, const CUmemAccessDesc* access,
                        size_t count) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto mappings = MappingsOf(address, size_bytes);
  if (mappings.empty() || count != 1) return CUDA_ERROR_INVALID_VALUE;
  for (const auto& mapping : mappings) {
    if (mapping->physical->facts.gpu != GpuAt(access->location)) return CUDA_ERROR_INVALID_DEVICE;
    mapping->accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  }
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size_bytes) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto mappings = MappingsOf(address, size_bytes);
  for (const auto& mapping : mappings) {
    mapping->context = nullptr;
    entry.driver.allocations.erase(mapping->address);
  }
  return mappings.empty() ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
