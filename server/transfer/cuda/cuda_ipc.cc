#include "server/transfer/cuda/cuda_ipc.h"

#include <algorithm>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_join.h"
#include "common/cuda_driver.h"
#include "common/mutex.h"
#include "common/status.h"
#include "server/transfer/cuda/gpu.h"
#include "server/transfer/cuda/pinned_pool.h"

namespace kvloft {
namespace {

constexpr size_t kMaxRegions = 4096;

// Checks what can be checked without the driver, and returns the regions' GPU.
absl::StatusOr<GpuUuid> CheckRegions(absl::Span<const CudaIpcRegion> regions) {
  if (regions.empty() || regions.size() > kMaxRegions) {
    return InvalidArgument("a registration takes 1 to ", kMaxRegions, " CUDA regions, not ",
                           regions.size());
  }
  for (size_t i = 0; i < regions.size(); ++i) {
    const CudaIpcRegion& region = regions[i];
    if (region.handle.size() != CU_IPC_HANDLE_SIZE) {
      return InvalidArgument("region ", i, ": handle has ", region.handle.size(),
                             " bytes; send all ", CU_IPC_HANDLE_SIZE, " of the CUipcMemHandle");
    }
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
  explicit Gpus(Bytes pool) : pool_(pool) {}

  Gpu& Get(const CudaDriver& driver, const CudaDevice& device) {
    MutexLock lock(mutex_);
    if (!pinned_) pinned_.emplace(pool_);
    std::unique_ptr<Gpu>& gpu = gpus_[device.uuid];
    if (gpu == nullptr) gpu = std::make_unique<Gpu>(driver, device, *pinned_);
    return *gpu;
  }

 private:
  const Bytes pool_;
  Mutex mutex_;
  absl::flat_hash_map<GpuUuid, std::unique_ptr<Gpu>> gpus_ ABSL_GUARDED_BY(mutex_);
  // Destroyed first, because unpinning needs the GPUs' contexts.
  std::optional<PinnedPool> pinned_ ABSL_GUARDED_BY(mutex_);
};

CudaIpc::CudaIpc(Bytes pool) : gpus_(std::make_unique<Gpus>(pool)) {}

CudaIpc::~CudaIpc() = default;

absl::StatusOr<std::shared_ptr<EngineMemory>> CudaIpc::Map(
    absl::Span<const CudaIpcRegion> regions) {
  KVLOFT_ASSIGN_OR_RETURN(const GpuUuid uuid, CheckRegions(regions));
  const absl::StatusOr<const CudaDriver*> driver = CudaDriver::Load();
  if (!driver.ok()) return WithContext("the daemon cannot use CUDA", driver.status());
  KVLOFT_ASSIGN_OR_RETURN(const CudaDevice* device, FindDevice(**driver, uuid));
  return gpus_->Get(**driver, *device).Map(regions);
}

}  // namespace kvloft
