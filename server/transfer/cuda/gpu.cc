#include "server/transfer/cuda/gpu.h"

#include <cstring>
#include <future>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/log.h"
#include "common/size.h"
#include "common/status.h"
#include "server/transfer/cuda/vmm_mapping.h"

namespace kvloft {
namespace {

// These are the driver's errors for a handle that is corrupt, stale or not accessible to this
// process.
bool IsHandleError(CUresult result) {
  return result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_HANDLE ||
         result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_MAP_FAILED ||
         result == CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
}

}  // namespace

class Gpu::Memory final : public EngineMemory {
 public:
  // `unmap` runs on the mapper thread. `copy_path` must be a string literal.
  Memory(Gpu& gpu, absl::string_view copy_path, ThreadPool::Task unmap,
         std::vector<DeviceRegion> regions, std::vector<uint64_t> sizes)
      : gpu_(gpu),
        copy_path_(copy_path),
        unmap_(std::move(unmap)),
        regions_(std::move(regions)),
        sizes_(std::move(sizes)) {}

  ~Memory() override {
    gpu_.mapper_.Post([unmap = std::move(unmap_), on_unmapped = TakeOnUnmapped()]() mutable {
      unmap();
      on_unmapped();
    });
  }

  absl::string_view copy_path() const override { return copy_path_; }
  bool copies_by_dma() const override { return true; }
  std::optional<uint32_t> SocketForStore(uint32_t slices) const override {
    std::vector<int> gpu_nodes;
    gpu_nodes.reserve(gpu_.driver_.devices.size());
    for (const CudaDevice& device : gpu_.driver_.devices) gpu_nodes.push_back(device.numa_node);
    return gpu_.sockets_.ForStore(gpu_.device_.numa_node, gpu_nodes, slices);
  }
  ThreadPool* checkers() const override { return &gpu_.checkers_; }
  // A batch takes under a millisecond on a PCIe link. That is long compared with the cost of
  // submitting it, and short for a client that waits for a cancelled load.
  uint64_t batch_bytes() const override { return 16 * kMiB; }
  // One batch runs, one waits behind it on the stream, and one is being completed and replaced.
  int batches_in_flight() const override { return 3; }
  absl::Span<const uint64_t> region_sizes() const override { return sizes_; }

  void Copy(Direction direction, std::vector<CopyRange> ranges, Done done) override {
    CopyStream& stream = direction == Direction::kToEngine ? *gpu_.loads_ : *gpu_.stores_;
    stream.Copy(regions_, std::move(ranges), std::move(done));
  }

 private:
  Gpu& gpu_;
  const absl::string_view copy_path_;
  ThreadPool::Task unmap_;
  const std::vector<DeviceRegion> regions_;
  const std::vector<uint64_t> sizes_;
};

// The streams are destroyed before the mapper thread, because a Done callback that is just ending
// may drop the last reference to a Memory, which posts to the mapper.
Gpu::~Gpu() {
  loads_.reset();
  stores_.reset();
}

absl::StatusOr<std::shared_ptr<EngineMemory>> Gpu::Map(absl::Span<const CudaIpcRegion> regions) {
  return OnMapper([&] { return MapIpc(regions); });
}

absl::StatusOr<std::shared_ptr<EngineMemory>> Gpu::Map(absl::Span<const CudaVmmRegion> regions,
                                                       const VmmAllocations& allocations) {
  return OnMapper([&] { return MapVmm(regions, allocations); });
}

Gpu::Mapped Gpu::OnMapper(absl::FunctionRef<Mapped()> map) {
  std::promise<Mapped> promise;
  auto result = promise.get_future();
  mapper_.Post([this, map, promise = std::move(promise)]() mutable {
    promise.set_value(serving_ ? map() : MapFirst(map));
  });
  return result.get();
}

Gpu::Mapped Gpu::MapFirst(absl::FunctionRef<Mapped()> map) {
  // A failed registration must not leave a context on a GPU that nobody uses.
  absl::Cleanup undo = [this] {
    loads_.reset();
    stores_.reset();
    context_.reset();
  };
  KVLOFT_ASSIGN_OR_RETURN(context_, CudaContext::Create(driver_, device_));
  KVLOFT_RETURN_IF_ERROR(context_->MakeCurrent());
  KVLOFT_ASSIGN_OR_RETURN(loads_, CopyStream::Create(*context_, pool_, Direction::kToEngine));
  KVLOFT_ASSIGN_OR_RETURN(stores_, CopyStream::Create(*context_, pool_, Direction::kFromEngine));
  KVLOFT_ASSIGN_OR_RETURN(std::shared_ptr<EngineMemory> memory, map());
  std::move(undo).Cancel();
  serving_ = true;
  pool_.PinInBackground(*context_);
  LogInfo("serving ", FormatGpuUuid(device_.uuid), " (", device_.name, ", CUDA ",
          FormatCudaVersion(driver_.version), "); the GPU path is experimental");
  return memory;
}

Gpu::Mapped Gpu::MapIpc(absl::Span<const CudaIpcRegion> regions) {
  KVLOFT_RETURN_IF_ERROR(context_->health());
  std::vector<std::string> handles;
  std::vector<DeviceRegion> mapped;
  std::vector<uint64_t> sizes;
  absl::Cleanup undo = [&] { Close(handles); };
  for (const CudaIpcRegion& region : regions) {
    const std::string name = absl::StrCat("region ", mapped.size());
    const absl::StatusOr<Allocation> allocation = Open(region.handle);
    if (!allocation.ok()) return WithContext(name, allocation.status());
    handles.push_back(region.handle);
    if (region.offset_bytes > allocation->size_bytes ||
        region.size_bytes > allocation->size_bytes - region.offset_bytes) {
      return InvalidArgument(name, ": ", region.size_bytes, " bytes at offset ",
                             region.offset_bytes, " do not fit its allocation of ",
                             allocation->size_bytes,
                             " bytes; count the offset from the base that cuMemGetAddressRange "
                             "gives");
    }
    mapped.push_back(
        {allocation->begin + region.offset_bytes, {allocation->begin + allocation->size_bytes}});
    sizes.push_back(region.size_bytes);
  }
  std::move(undo).Cancel();
  return std::make_shared<Memory>(
      *this, "cuda-ipc", [this, handles = std::move(handles)] { Close(handles); },
      std::move(mapped), std::move(sizes));
}

Gpu::Mapped Gpu::MapVmm(absl::Span<const CudaVmmRegion> regions,
                        const VmmAllocations& allocations) {
  KVLOFT_RETURN_IF_ERROR(context_->health());
  KVLOFT_ASSIGN_OR_RETURN(std::unique_ptr<VmmMapping> mapping,
                          VmmMapping::Create(*context_, allocations));
  std::vector<DeviceRegion> mapped;
  std::vector<uint64_t> sizes;
  for (const CudaVmmRegion& region : regions) {
    mapped.push_back(mapping->Region(region.offset_bytes, region.size_bytes));
    sizes.push_back(region.size_bytes);
  }
  return std::make_shared<Memory>(
      *this, "cuda-vmm", [mapping = std::move(mapping)]() mutable { mapping.reset(); },
      std::move(mapped), std::move(sizes));
}

absl::StatusOr<Gpu::Allocation> Gpu::Open(const std::string& handle) {
  if (const auto known = allocations_.find(handle); known != allocations_.end()) {
    ++known->second.references;
    return known->second;
  }
  CUipcMemHandle raw;
  std::memcpy(raw.reserved, handle.data(), sizeof raw.reserved);
  CUdeviceptr begin = 0;
  const CUresult opened =
      driver_.ipc_open_mem_handle(&begin, raw, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  absl::Status status = context_->Check(opened, "cuIpcOpenMemHandle");
  if (IsHandleError(opened)) {
    return InvalidArgument(
        "the handle must name a live cudaMalloc allocation on this GPU, and containers may need to "
        "share a PID namespace: ",
        status.message());
  }
  KVLOFT_RETURN_IF_ERROR(status);
  CUdeviceptr base = 0;
  size_t size_bytes = 0;
  status = context_->Check(driver_.mem_get_address_range(&base, &size_bytes, begin),
                           "cuMemGetAddressRange");
  if (!status.ok()) {
    driver_.ipc_close_mem_handle(begin);
    return status;
  }
  return allocations_[handle] = {begin, base + size_bytes - begin, 1};
}

void Gpu::Close(absl::Span<const std::string> handles) {
  for (const std::string& handle : handles) {
    const auto found = allocations_.find(handle);
    if (--found->second.references > 0) continue;
    const absl::Status status =
        context_->Check(driver_.ipc_close_mem_handle(found->second.begin), "cuIpcCloseMemHandle");
    if (!status.ok()) {
      LogError(FormatSize(found->second.size_bytes), " of ", FormatGpuUuid(device_.uuid),
               " may stay allocated until kvloft restarts: ", status.message());
    }
    allocations_.erase(found);
  }
}

}  // namespace kvloft
