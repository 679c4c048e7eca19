// Turns ranges into as few descriptors and driver calls as it can. Plain arithmetic: it calls
// nothing in CUDA.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// Where a region lies in the daemon's address space.
struct DeviceRegion {
  uint64_t begin = 0;
  // Where each of the allocations that it lies in ends, in order.
  std::vector<uint64_t> allocation_ends;
};

// Host memory that one copy may cover: it lies within one registration, or outside them all.
struct HostStretch {
  const std::byte* begin = nullptr;
  uint64_t size_bytes = 0;
  bool pinned = false;
};

// Evenly spaced rows that lie within one device allocation and one stretch.
struct DmaRange {
  uint64_t allocation = 0;             // Equal for ranges of one allocation.
  const std::byte* stretch = nullptr;  // Equal for ranges of one stretch.
  bool pinned = false;
  uint64_t device = 0;
  std::byte* host = nullptr;
  uint64_t size_bytes = 0;  // Of one row.
  uint64_t rows = 1;
  uint64_t device_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;
};

// The driver refuses a copy that spans two registrations, so ranges are cut where stretches end. It
// promises nothing for one that spans two allocations, so they are cut there too.
std::vector<DmaRange> ResolveRanges(absl::Span<const DeviceRegion> regions,
                                    absl::Span<const CopyRange> ranges,
                                    absl::FunctionRef<HostStretch(const std::byte*)> stretch_at);

struct CopyAbilities {
  bool batches = false;
  uint64_t max_pitch_bytes = 0;
};

// Each range is one descriptor, and they may run in any order. Only strided ones have several rows.
struct CopyPlan {
  std::vector<DmaRange> batched;
  std::vector<DmaRange> single;
  std::vector<DmaRange> strided;
};

CopyPlan PlanCopies(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities);

}  // namespace kvloft
