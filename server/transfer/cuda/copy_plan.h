// Turns ranges into as few driver calls as it can. Plain arithmetic: it calls nothing in CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/types/span.h"

namespace kvloft {

// A copy that lies within one device allocation and one stretch of host memory.
struct DmaRange {
  uint64_t allocation = 0;             // Equal for ranges of one allocation.
  const std::byte* stretch = nullptr;  // Equal for ranges of one stretch.
  bool pinned = false;
  uint64_t device = 0;
  std::byte* host = nullptr;
  uint64_t size_bytes = 0;
};

// `rows` copies like `first`, evenly spaced on both sides.
struct StridedCopy {
  DmaRange first;
  uint64_t rows = 1;
  uint64_t device_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;
};

struct CopyAbilities {
  bool batches = false;
  uint64_t max_pitch_bytes = 0;
};

// The copies may run in any order.
struct CopyPlan {
  std::vector<DmaRange> batched;
  std::vector<DmaRange> single;
  std::vector<StridedCopy> strided;
};

CopyPlan PlanCopies(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities);

}  // namespace kvloft
