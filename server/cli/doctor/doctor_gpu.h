// Acts as an engine on one GPU: it stores scattered blocks, loads them into other blocks, compares
// the bytes and times the transfers.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/client.h"
#include "common/cuda_driver.h"
#include "common/size.h"

namespace kvloft {

inline constexpr uint64_t kTrialChunkBytes = 2 * kMiB;

// Each figure is the median of several rounds, after one warm-up round.
struct Bandwidth {
  double to_gpu_bytes_per_second = 0;
  double from_gpu_bytes_per_second = 0;
};

struct LayoutTrial {
  std::string name;
  uint64_t piece_bytes = 0;
  uint64_t checked_bytes = 0;
  Bandwidth bandwidth;  // It is timed from the client's call to the reply.
};

struct GpuTrial {
  Bandwidth pinned_copy;  // The baseline: one contiguous copy within this process.
  std::vector<LayoutTrial> layouts;
};

// `size_bytes` must be a whole number of chunks that fits the daemon's pool. Returns DataLoss if a
// byte differs, and Aborted if a transfer is incomplete.
absl::StatusOr<GpuTrial> TryGpu(const CudaDriver& driver, const CudaDevice& device,
                                const client::Client& client, uint64_t size_bytes);

}  // namespace kvloft
