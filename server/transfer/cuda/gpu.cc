#include "server/transfer/cuda/gpu.h"

#include <chrono>
#include <cstring>
#include <future>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/log.h"
#include "common/size.h"
#include "common/status.h"
#include "server/transfer/cuda/copy_trials.h"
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

  absl::Status Prepare(const std::vector<Layout>& layouts) override {
    KVLOFT_ASSIGN_OR_RETURN(slow_copy_bytes_per_second_, gpu_.Prepare(regions_, layouts));
    return absl::OkStatus();
  }
  double slow_copy_bytes_per_second() const override { return slow_copy_bytes_per_second_; }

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
  double slow_copy_bytes_per_second_ = 0;
};

Gpu::Gpu(const CudaDriver& driver, const CudaDevice& device, PinnedPool& pool,
         const Sockets& sockets, std::optional<CopyWay> forced)
    : driver_(driver),
      device_(device),
      pool_(pool),
      sockets_(sockets),
      forced_(forced),
      trial_watch_(absl::StrCat("a trial copy on ", FormatGpuUuid(device.uuid))) {}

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

void Gpu::Tick(absl::Duration elapsed) {
  if (!serving_) return;
  trial_watch_.Tick(elapsed);
  loads_->Tick(elapsed);
  stores_->Tick(elapsed);
}

absl::Status Gpu::health() const {
  if (!serving_) return absl::OkStatus();
  absl::Status status = context_->health();
  status.Update(trial_watch_.health());
  status.Update(loads_->health());
  status.Update(stores_->health());
  return status;
}

bool Gpu::WaitForCopies() const {
  return !serving_ ||
         (trial_watch_.WaitUntilIdle() && loads_->WaitForCopies() && stores_->WaitForCopies());
}

std::optional<GpuStats> Gpu::stats() const {
  if (!serving_) return std::nullopt;
  GpuStats stats{.uuid = FormatGpuUuid(device_.uuid),
                 .name = device_.name,
                 .health = health(),
                 .loads = loads_->stats(),
                 .stores = stores_->stats()};
  MutexLock lock(mutex_);
  stats.unmeasured_because =
      forced_ ? absl::StrCat("gpu-copy is ", kCopyWayNames[*forced_]) : unmeasured_because_;
  return stats;
}

absl::StatusOr<double> Gpu::Prepare(absl::Span<const DeviceRegion> regions,
                                    absl::Span<const Layout> layouts) {
  if (forced_) return 0;
  // The task owns what it uses, because we stop waiting for it if the driver hangs.
  std::promise<void> promise;
  const std::future<void> measured = promise.get_future();
  mapper_.Post([this, shapes = SampleShapes(regions, layouts, loads_->choices()),
                promise = std::move(promise)]() mutable {
    absl::Status status;
    trial_watch_.Begin();
    pool_.WithoutBackgroundPinning([&] { status = Measure(shapes); });
    trial_watch_.End();
    if (!status.ok()) {
      LogWarning("cannot time the copies of ", FormatGpuUuid(device_.uuid),
                 ", so they go the default ways: ", status.message());
    }
    {
      MutexLock lock(mutex_);
      unmeasured_because_ = std::string(status.message());
    }
    promise.set_value();
  });
  for (bool ended = false; !ended;) {
    ended = measured.wait_for(std::chrono::milliseconds(50)) == std::future_status::ready;
    KVLOFT_RETURN_IF_ERROR(health());
  }
  // These are the seconds that it takes to load a byte and to store it.
  double pieces_seconds = 0;
  double contiguous_seconds = 0;
  for (const CopyStream* stream : {loads_.get(), stores_.get()}) {
    const GpuCopyStats stats = stream->stats();
    const double speed =
        ExpectedSpeed(SampleShapes(regions, layouts, stats.choices), stats.choices);
    if (speed == 0) return 0;
    pieces_seconds += 1 / speed;
    contiguous_seconds += 1 / stats.contiguous_bytes_per_second;
  }
  return pieces_seconds > 2 * contiguous_seconds ? 2 / pieces_seconds : 0;
}

absl::Status Gpu::Measure(const BytesByShape& shapes) {
  for (const auto& [shape, size_bytes] : shapes) {
    const uint64_t row_bytes = shape.first;
    for (CopyStream* stream : {loads_.get(), stores_.get()}) {
      const CopyChoices choices = stream->choices();
      if (choices.speeds[CopyChoices::SizeClassOf(row_bytes)].row_bytes != 0) continue;
      KVLOFT_ASSIGN_OR_RETURN(
          const TrialResults results,
          RunCopyTrials(*context_, stream->direction(), row_bytes, choices, trial_watch_));
      stream->Adopt(results);
    }
  }
  return absl::OkStatus();
}

Gpu::Mapped Gpu::OnMapper(absl::FunctionRef<Mapped()> map) {
  // The mapper may be stuck in a driver that hangs, so this comes before waiting for it.
  KVLOFT_RETURN_IF_ERROR(health());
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
  KVLOFT_ASSIGN_OR_RETURN(loads_,
                          CopyStream::Create(*context_, pool_, Direction::kToEngine, forced_));
  KVLOFT_ASSIGN_OR_RETURN(stores_,
                          CopyStream::Create(*context_, pool_, Direction::kFromEngine, forced_));
  KVLOFT_ASSIGN_OR_RETURN(std::shared_ptr<EngineMemory> memory, map());
  std::move(undo).Cancel();
  serving_ = true;
  pool_.PinInBackground(*context_);
  LogInfo("serving ", FormatGpuUuid(device_.uuid), " (", device_.name, ", CUDA ",
          FormatCudaVersion(driver_.version), "); the GPU path is experimental");
  return memory;
}

Gpu::Mapped Gpu::MapIpc(absl::Span<const CudaIpcRegion> regions) {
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
