// What `kvloft status` shows of a GPU.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/status.h"
#include "server/transfer/cuda/copy_ways.h"

namespace kvloft {

// Of one direction.
struct GpuCopyStats {
  CopyChoices choices;
  ByWay<std::string> disabled_because;
  // The engines' bytes that were queued by each way.
  ByWay<uint64_t> copied_bytes;
  // The speed of one large copy from pinned memory, or 0 if nothing was measured.
  double contiguous_bytes_per_second = 0;
};

struct GpuStats {
  std::string uuid;
  std::string name;
  absl::Status health;
  // Why the ways were not timed for the latest registration that needed it, or empty.
  std::string unmeasured_because;
  GpuCopyStats loads;
  GpuCopyStats stores;
};

}  // namespace kvloft
