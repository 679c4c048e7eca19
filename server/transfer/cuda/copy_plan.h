// Turns ranges into as few descriptors and driver calls as it can. Plain arithmetic: it calls
// nothing in CUDA.
#pragma once

#include <cuda.h>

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
  bool Holds(const std::byte* host, uint64_t length_bytes) const {
    const uint64_t at = reinterpret_cast<uintptr_t>(host) - reinterpret_cast<uintptr_t>(begin);
    return at < size_bytes && length_bytes <= size_bytes - at;
  }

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

struct CopyAbilities {
  bool batches = false;
  uint64_t max_pitch_bytes = 0;
};

// Copies of one row each, in the three arrays that the driver's batch takes.
struct PlainCopies {
  size_t size() const { return sizes.size(); }
  void Reserve(size_t count) {
    devices.reserve(count);
    hosts.reserve(count);
    sizes.reserve(count);
  }
  void Add(uint64_t device, const std::byte* host, uint64_t size_bytes) {
    devices.push_back(device);
    hosts.push_back(reinterpret_cast<CUdeviceptr>(host));
    sizes.push_back(size_bytes);
  }

  std::vector<CUdeviceptr> devices;
  std::vector<CUdeviceptr> hosts;
  std::vector<size_t> sizes;
};

// Each entry is one descriptor, and they may run in any order.
struct CopyPlan {
  PlainCopies batched;
  PlainCopies single;
  std::vector<DmaRange> strided;
};

using StretchAt = absl::FunctionRef<HostStretch(const std::byte*)>;

// The driver refuses a copy that spans two registrations, so ranges are cut where stretches end. It
// promises nothing for one that spans two allocations, so they are cut there too.
CopyPlan PlanCopies(absl::Span<const DeviceRegion> regions, absl::Span<const CopyRange> ranges,
                    StretchAt stretch_at, const CopyAbilities& abilities);

// Its last step, for ranges that have been cut.
void AddToPlan(absl::Span<const DmaRange> ranges, const CopyAbilities& abilities, CopyPlan& plan);

}  // namespace kvloft
