// Plays an engine on one GPU: stores scattered blocks, loads them into others, compares and times.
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

// Medians of several rounds, after one that warms up.
struct Bandwidth {
  double to_gpu_bytes_per_second = 0;
  double from_gpu_bytes_per_second = 0;
};

struct LayoutTrial {
  std::string name;
  uint64_t piece_bytes = 0;
  uint64_t checked_bytes = 0;
  Bandwidth bandwidth;  // From the client's call to its answer.
};

struct GpuTrial {
  Bandwidth pinned_copy;  // One contiguous copy within this process.
  std::vector<LayoutTrial> layouts;
};

// `size_bytes` is a whole number of chunks, and fits the daemon's pool. DataLoss if a byte differs,
// and Aborted if a transfer falls short.
absl::StatusOr<GpuTrial> TryGpu(const CudaDriver& driver, const CudaDevice& device,
                                const client::Client& client, uint64_t size_bytes);

}  // namespace kvloft
