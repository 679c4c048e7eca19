// The daemon's side of the GPU path in the test's own process, over a pool of a little more than
// two slabs.
#pragma once

#include <future>
#include <memory>
#include <string>
#include <vector>

#include "server/transfer/cuda/cuda_ipc.h"
#include "server/transfer/cuda/pinned_pool.h"
#include "tests/cuda/support/child.h"
#include "tests/support/testing.h"

namespace kvloft {

class Copier {
 public:
  static constexpr uint64_t kPoolBytes = 2 * PinnedPool::kSlabBytes + kMiB;

  explicit Copier(
      Sockets sockets = {}, CudaIpc::FaultIn fault_in = [](Bytes) { return absl::OkStatus(); })
      : ipc_(Bytes(pool(), kPoolBytes), std::move(fault_in), std::move(sockets)) {}

  static CudaIpcRegion Region(const EngineProcess& engine, const CudaDevice& device,
                              uint64_t offset_bytes, uint64_t size_bytes) {
    return {engine.handle(), std::string(device.uuid.view()), offset_bytes, size_bytes};
  }

  static std::future<absl::Status> Start(EngineMemory& memory, Direction direction,
                                         std::vector<CopyRange> ranges) {
    std::promise<absl::Status> promise;
    std::future<absl::Status> result = promise.get_future();
    memory.Copy(direction, std::move(ranges),
                [promise = std::move(promise)](const absl::Status& status) mutable {
                  promise.set_value(status);
                });
    return result;
  }

  absl::StatusOr<std::shared_ptr<EngineMemory>> Map(const std::vector<CudaIpcRegion>& regions) {
    return ipc_.Map(regions);
  }

  CudaIpc& ipc() { return ipc_; }

  // There is ordinary memory for 1 MiB on either side of the pool.
  std::byte* pool(int64_t offset_bytes = 0) const { return memory_.data() + kMiB + offset_bytes; }
  std::string Read(int64_t offset_bytes, uint64_t size_bytes) const {
    return {reinterpret_cast<const char*>(pool(offset_bytes)), size_bytes};
  }

 private:
  const Mapping memory_ = Must(Mapping::Anonymous(kPoolBytes + 2 * kMiB));
  CudaIpc ipc_;
};

}  // namespace kvloft
