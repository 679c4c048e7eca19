#include "server/transfer/cuda/cuda_ipc.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "common/cuda_driver.h"
#include "common/mutex.h"
#include "common/status.h"
#include "common/threads.h"
#include "server/numa/binding.h"
#include "server/transfer/cuda/gpu.h"
#include "server/transfer/cuda/pinned_pool.h"

namespace kvloft {
namespace {

constexpr size_t kMaxRegions = 4096;
constexpr uint64_t kMaxVmmBytes = uint64_t{1} << 44;

// Checks what can be checked without the driver, and returns the regions' GPU.
template <typename Region>
absl::StatusOr<GpuUuid> CheckRegions(absl::Span<const Region> regions) {
  if (regions.empty() || regions.size() > kMaxRegions) {
    return InvalidArgument("a registration takes 1 to ", kMaxRegions, " CUDA regions, not ",
                           regions.size());
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    const Region& region = regions[i];
    if (region.gpu_uuid.size() != kIdBytes) {
      return InvalidArgument("region ", i, ": gpu_uuid has ", region.gpu_uuid.size(),
                             " bytes; send the ", kIdBytes, " of the CUuuid, not its text");
    }
    if (region.gpu_uuid != regions[0].gpu_uuid) {
      return InvalidArgument("region ", i,
                             " is on another GPU than region 0; register each GPU's memory apart");
    }
    if (region.size_bytes == 0) return InvalidArgument("region ", i, " is empty; leave it out");
  }
  return *GpuUuid::FromBytes(regions[0].gpu_uuid);
}

absl::Status CheckFit(absl::Span<const CudaVmmRegion> regions, const VmmAllocations& allocations) {
  if (allocations.descriptors.size() != allocations.sizes_bytes.size()) {
    return InvalidArgument("allocation_bytes has ", allocations.sizes_bytes.size(), " sizes for ",
                           allocations.descriptors.size(), " descriptors; send one for each");
  }
  uint64_t total_bytes = 0;
  for (const uint64_t size_bytes : allocations.sizes_bytes) {
    if (size_bytes == 0 || size_bytes > kMaxVmmBytes - total_bytes) {
      return InvalidArgument("allocation_bytes has a size of ", size_bytes,
                             "; send the sizes that cuMemCreate was given");
    }
    total_bytes += size_bytes;
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].offset_bytes > total_bytes ||
        regions[i].size_bytes > total_bytes - regions[i].offset_bytes) {
      return InvalidArgument("region ", i, " runs past the end of the allocations' ", total_bytes,
                             " bytes");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<const CudaDevice*> FindDevice(const CudaDriver& driver, const GpuUuid& uuid) {
  const auto found = std::ranges::find(driver.devices, uuid, &CudaDevice::uuid);
  if (found != driver.devices.end()) return &*found;
  const auto format = [](std::string* out, const CudaDevice& device) {
    out->append(FormatGpuUuid(device.uuid));
  };
  return InvalidArgument(FormatGpuUuid(uuid), " is not visible to the daemon, which sees ",
                         absl::StrJoin(driver.devices, ", ", format),
                         "; check its CUDA_VISIBLE_DEVICES, and in a container set "
                         "NVIDIA_VISIBLE_DEVICES=all");
}

}  // namespace

class CudaIpc::Gpus {
 public:
  Gpus(Bytes pool, FaultIn fault_in, Sockets sockets, std::optional<CopyWay> forced)
      : pool_(pool),
        fault_in_(std::move(fault_in)),
        sockets_(std::move(sockets)),
        forced_(forced) {}
  ~Gpus() {
    for (Gpu* gpu : All()) gpu->JoinTrials();
  }

  absl::StatusOr<Gpu*> Get(const GpuUuid& uuid) {
    const absl::StatusOr<const CudaDriver*> driver = CudaDriver::Load();
    if (!driver.ok()) return WithContext("the daemon cannot use CUDA", driver.status());
    KVLOFT_ASSIGN_OR_RETURN(const CudaDevice* device, FindDevice(**driver, uuid));
    MutexLock may_pin(before_pinning_);
    MutexLock lock(mutex_);
    if (const auto known = gpus_.find(uuid); known != gpus_.end()) return known->second.get();
    return UnlessOutOfThreads([&]() ABSL_NO_THREAD_SAFETY_ANALYSIS -> absl::StatusOr<Gpu*> {
      if (!pinned_) pinned_.emplace(pool_, fault_in_);
      // The threads that the Gpu starts inherit this affinity, and so do the driver's threads for
      // its context.
      const OnCpus near(sockets_.CpusNear(device->numa_node));
      auto gpu = std::make_unique<Gpu>(**driver, *device, *pinned_, sockets_, forced_);
      return gpus_.emplace(uuid, std::move(gpu)).first->second.get();
    });
  }

  absl::Status WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work) {
    {
      MutexLock no_pinning(before_pinning_);
      if (pinned() == nullptr) return work();
    }
    return pinned()->WhileUnpinned(slab, work);
  }

  // A Gpu is never removed, so the pointers stay valid.
  std::vector<Gpu*> All() {
    MutexLock lock(mutex_);
    std::vector<Gpu*> all;
    all.reserve(gpus_.size());
    for (const auto& [uuid, gpu] : gpus_) all.push_back(gpu.get());
    return all;
  }

 private:
  PinnedPool* pinned() {
    MutexLock lock(mutex_);
    return pinned_ ? &*pinned_ : nullptr;
  }

  const Bytes pool_;
  const FaultIn fault_in_;
  const Sockets sockets_;
  const std::optional<CopyWay> forced_;
  // Holding it stops the first GPU from starting to pin. It is taken before `mutex_`.
  Mutex before_pinning_{LockRank::kCudaStartup};
  Mutex mutex_{LockRank::kCuda};
  absl::flat_hash_map<GpuUuid, std::unique_ptr<Gpu>> gpus_ ABSL_GUARDED_BY(mutex_);
  // It is declared last and so destroyed first, because unpinning needs the GPUs' contexts.
  std::optional<PinnedPool> pinned_ ABSL_GUARDED_BY(mutex_);
};

CudaIpc::CudaIpc(Bytes pool, FaultIn fault_in, Sockets sockets, std::optional<CopyWay> forced)
    : gpus_(std::make_unique<Gpus>(pool, std::move(fault_in), std::move(sockets), forced)) {}

CudaIpc::~CudaIpc() = default;

absl::StatusOr<std::shared_ptr<EngineMemory>> CudaIpc::Map(
    absl::Span<const CudaIpcRegion> regions) {
  KVLOFT_ASSIGN_OR_RETURN(const GpuUuid uuid, CheckRegions(regions));
  for (size_t i = 0; i < regions.size(); ++i) {
    if (regions[i].handle.size() != CU_IPC_HANDLE_SIZE) {
      return InvalidArgument("region ", i, ": handle has ", regions[i].handle.size(),
                             " bytes; send all ", CU_IPC_HANDLE_SIZE, " of the CUipcMemHandle");
    }
  }
  KVLOFT_ASSIGN_OR_RETURN(Gpu* const gpu, gpus_->Get(uuid));
  return gpu->Map(regions);
}

absl::StatusOr<std::shared_ptr<EngineMemory>> CudaIpc::Map(absl::Span<const CudaVmmRegion> regions,
                                                           const VmmAllocations& allocations) {
  KVLOFT_ASSIGN_OR_RETURN(const GpuUuid uuid, CheckRegions(regions));
  KVLOFT_RETURN_IF_ERROR(CheckFit(regions, allocations));
  KVLOFT_ASSIGN_OR_RETURN(Gpu* const gpu, gpus_->Get(uuid));
  return gpu->Map(regions, allocations);
}

absl::Status CudaIpc::WhileUnpinned(Bytes slab, absl::FunctionRef<absl::Status()> work) {
  return gpus_->WhileUnpinned(slab, work);
}

void CudaIpc::Tick(absl::Duration elapsed) {
  for (Gpu* gpu : gpus_->All()) gpu->Tick(elapsed);
}

absl::Status CudaIpc::health() const {
  absl::Status status;
  for (const Gpu* gpu : gpus_->All()) status.Update(gpu->health());
  return status;
}

bool CudaIpc::WaitForCopies() const {
  return std::ranges::all_of(gpus_->All(), &Gpu::WaitForCopies);
}

std::vector<GpuStats> CudaIpc::Stats() const {
  std::vector<GpuStats> all;
  for (const Gpu* gpu : gpus_->All()) {
    if (std::optional<GpuStats> stats = gpu->stats()) all.push_back(*std::move(stats));
  }
  std::ranges::sort(all, {}, &GpuStats::uuid);
  return all;
}

}  // namespace kvloft
