// GPU memory, its IPC handles, and pinned host memory.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "tests/cuda/stand_in/driver.h"

namespace kvloft::stand_in {
namespace {

constexpr uint64_t kGpuBytes = uint64_t{80} << 30;
constexpr uint64_t kHandleMagic = 0x6e692d646e617473;

struct Handle {
  uint64_t magic;
  uint64_t inode;
  uint64_t size_bytes;
  pid_t exporter;
  int fd;
  int gpu;
  uint32_t charge;
};
static_assert(sizeof(Handle) <= CU_IPC_HANDLE_SIZE);

UniqueFd OpenControls() {
  return UniqueFd(open(TheDriver().controls_path.c_str(), O_RDWR | O_CLOEXEC));
}

uint64_t InodeOf(const UniqueFd& file) {
  struct stat status{};
  return fstat(file.get(), &status) == 0 ? status.st_ino : 0;
}

Allocation* Map(CUcontext context, UniqueFd file, uint64_t size_bytes, uint32_t charge) {
  void* bytes = mmap(nullptr, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  void* address = mmap(nullptr, size_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (bytes == MAP_FAILED || address == MAP_FAILED) return nullptr;
  const auto allocation = std::make_shared<Allocation>();
  allocation->context = context;
  allocation->address = reinterpret_cast<CUdeviceptr>(address);
  allocation->size_bytes = size_bytes;
  allocation->bytes = static_cast<std::byte*>(bytes);
  allocation->inode = InodeOf(file);
  allocation->file = std::move(file);
  allocation->charge = charge;
  allocation->charge_lock = HoldCharge(charge);
  TheDriver().allocations[allocation->address] = allocation;
  return allocation.get();
}

void Unmap(const std::shared_ptr<Allocation>& allocation) {
  allocation->context = nullptr;
  TheDriver().allocations.erase(allocation->address);
}

bool IsFromMemAlloc(const Allocation& allocation) {
  return allocation.opens == 0 && allocation.physical == nullptr;
}

// The last registration that has a byte of the range in it, or the end.
auto Overlapping(uintptr_t begin, uint64_t size_bytes) {
  auto& registrations = TheDriver().registrations;
  auto found = registrations.lower_bound(begin + size_bytes);
  if (found == registrations.begin()) return registrations.end();
  --found;
  return found->first + found->second->size_bytes > begin ? found : registrations.end();
}

void Unpin(Registration& registration) {
  registration.context = nullptr;
  counts().pinned_bytes -= registration.size_bytes;
}

}  // namespace

uint64_t FreeBytes(int gpu) {
  const UniqueFd file = OpenControls();
  const auto& charges = TheDriver().controls->charges;
  uint64_t free_bytes = kGpuBytes;
  for (off_t index = 0; index < std::ssize(charges); ++index) {
    if (charges[index].gpu != gpu || charges[index].size_bytes == 0) continue;
    struct flock probe{.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1};
    fcntl(file.get(), F_OFD_GETLK, &probe);
    if (probe.l_type != F_UNLCK) free_bytes -= charges[index].size_bytes;
  }
  return free_bytes;
}

uint32_t Charge(int gpu, uint64_t size_bytes) {
  Controls& controls = *TheDriver().controls;
  const uint32_t charge = controls.next_charge++ % controls.charges.size();
  controls.charges[charge].gpu = gpu;
  controls.charges[charge].size_bytes = size_bytes;
  return charge;
}

UniqueFd HoldCharge(uint32_t charge) {
  UniqueFd file = OpenControls();
  struct flock hold{.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = charge, .l_len = 1};
  fcntl(file.get(), F_OFD_SETLK, &hold);
  return file;
}

Allocation::~Allocation() {
  munmap(bytes, size_bytes);
  if (physical == nullptr) munmap(reinterpret_cast<void*>(address), size_bytes);
}

std::shared_ptr<Allocation> AllocationAt(CUdeviceptr address) {
  const auto& allocations = TheDriver().allocations;
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  return address - found->first < found->second->size_bytes ? found->second : nullptr;
}

CUresult Locate(CUcontext context, Copy& copy) {
  const auto host = reinterpret_cast<uintptr_t>(copy.host);
  const uint64_t host_bytes = (copy.rows - 1) * copy.host_pitch_bytes + copy.width_bytes;
  const uint64_t device_bytes = (copy.rows - 1) * copy.device_pitch_bytes + copy.width_bytes;
  copy.allocation = AllocationAt(copy.device);
  if (copy.allocation == nullptr || copy.allocation->context != context ||
      !copy.allocation->accessible ||
      device_bytes > copy.allocation->address + copy.allocation->size_bytes - copy.device ||
      host == 0 || AllocationAt(host) != nullptr) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto found = Overlapping(host, host_bytes);
  if (found == TheDriver().registrations.end()) return CUDA_SUCCESS;
  const auto& [begin, registration] = *found;
  if (host < begin || host + host_bytes > begin + registration->size_bytes) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (registration->portable || registration->context == context) copy.registration = registration;
  return CUDA_SUCCESS;
}

void ReleaseMemoryOf(CUcontext context) {
  std::erase_if(TheDriver().allocations, [&](const auto& entry) {
    if (entry.second->context != context || entry.second->physical != nullptr) return false;
    entry.second->context = nullptr;
    counts().open_handles -= entry.second->opens;
    return true;
  });
  std::erase_if(TheDriver().registrations, [&](const auto& entry) {
    if (entry.second->context != context) return false;
    Unpin(*entry.second);
    return true;
  });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuda.h has its own style.
extern "C" {

CUresult cuMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  const Entry entry;
  if (entry.error) return entry.error;
  *free_bytes = FreeBytes(entry.context->gpu);
  *total_bytes = kGpuBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size_bytes) {
  const Entry entry;
  if (entry.error) return entry.error;
  if (size_bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (const CUresult error = Injected(Call::kAllocate)) return error;
  if (size_bytes > FreeBytes(entry.context->gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
  UniqueFd file(memfd_create("cuda-stand-in", MFD_CLOEXEC));
  if (ftruncate(file.get(), size_bytes) != 0) return CUDA_ERROR_OUT_OF_MEMORY;
  const uint32_t charge = Charge(entry.context->gpu, size_bytes);
  Allocation* allocation = Map(entry.context, std::move(file), size_bytes, charge);
  if (allocation == nullptr) return CUDA_ERROR_OUT_OF_MEMORY;
  allocation->for_trials = std::ranges::any_of(
      entry.driver.allocations, [](const auto& other) { return !IsFromMemAlloc(*other.second); });
  *address = allocation->address;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto allocation = AllocationAt(address);
  if (allocation == nullptr || allocation->address != address || !IsFromMemAlloc(*allocation)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  Unmap(allocation);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size_bytes, CUdeviceptr address) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto allocation = AllocationAt(address);
  if (allocation == nullptr) return CUDA_ERROR_NOT_FOUND;
  if (base != nullptr) *base = allocation->address;
  if (size_bytes != nullptr) *size_bytes = allocation->size_bytes;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const Entry entry;  // It needs no context.
  const auto allocation = AllocationAt(address);
  if (allocation == nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
    *static_cast<CUcontext*>(value) =
        allocation->physical == nullptr ? allocation->context : nullptr;
  } else if (attribute == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) {
    *static_cast<bool*>(value) = IsFromMemAlloc(*allocation);
  } else if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
    const std::vector<int>& gpus = entry.driver.gpus;
    *static_cast<int*>(value) = std::ranges::find(gpus, allocation->context->gpu) - gpus.begin();
  } else {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

// An address inside an allocation gives the handle of all of it, so the offset is lost.
CUresult cuIpcGetMemHandle(CUipcMemHandle* raw, CUdeviceptr address) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto allocation = AllocationAt(address);
  if (allocation == nullptr || !IsFromMemAlloc(*allocation)) return CUDA_ERROR_INVALID_VALUE;
  const Handle handle{kHandleMagic,      allocation->inode,      allocation->size_bytes,
                      getpid(),          allocation->file.get(), allocation->context->gpu,
                      allocation->charge};
  *raw = {};
  std::memcpy(raw->reserved, &handle, sizeof handle);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle raw, unsigned flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  Handle handle{};
  std::memcpy(&handle, raw.reserved, sizeof handle);
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || handle.magic != kHandleMagic) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (handle.exporter == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  if (handle.gpu != entry.context->gpu) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  Allocation* allocation = nullptr;
  for (const auto& [begin, known] : entry.driver.allocations) {
    if (known->inode == handle.inode) allocation = known.get();
  }
  if (allocation == nullptr) {
    const std::string path =
        "/proc/" + std::to_string(handle.exporter) + "/fd/" + std::to_string(handle.fd);
    struct stat status{};
    if (stat(path.c_str(), &status) != 0 || status.st_ino != handle.inode) {
      return CUDA_ERROR_INVALID_HANDLE;
    }
    allocation = Map(entry.context, UniqueFd(open(path.c_str(), O_RDWR | O_CLOEXEC)),
                     handle.size_bytes, handle.charge);
    if (allocation == nullptr) return CUDA_ERROR_MAP_FAILED;
  }
  ++allocation->opens;
  ++counts().open_handles;
  ++counts().handle_opens;
  *address = allocation->address;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto allocation = AllocationAt(address);
  if (allocation == nullptr || allocation->address != address || allocation->opens == 0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (allocation->context != entry.context) return CUDA_ERROR_INVALID_CONTEXT;
  if (--allocation->opens == 0) Unmap(allocation);
  counts().last_closing_thread = gettid();
  --counts().open_handles;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* host, size_t size_bytes, unsigned flags) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto begin = reinterpret_cast<uintptr_t>(host);
  const uintptr_t page = begin - begin % getpagesize();
  const bool mapped =
      msync(reinterpret_cast<void*>(page), begin - page + size_bytes, MS_ASYNC) == 0;
  if (size_bytes == 0 || !mapped || AllocationAt(begin) != nullptr) return CUDA_ERROR_INVALID_VALUE;
  if (Overlapping(begin, size_bytes) != entry.driver.registrations.end()) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  if (const CUresult error = Injected(Call::kHostRegister)) return error;
  entry.driver.registrations[begin] = std::make_shared<Registration>(
      Registration{entry.context, size_bytes, (flags & CU_MEMHOSTREGISTER_PORTABLE) != 0});
  counts().pinned_bytes += size_bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* host) {
  const Entry entry;
  if (entry.error) return entry.error;
  const auto found = entry.driver.registrations.find(reinterpret_cast<uintptr_t>(host));
  if (found == entry.driver.registrations.end()) return CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
  Unpin(*found->second);
  entry.driver.registrations.erase(found);
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace kvloft::stand_in
