// Turns copy ranges into DMA descriptors, each for the way that suits its shape. It is pure
// arithmetic and never calls CUDA, so any thread may call it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/types/span.h"
#include "server/transfer/cuda/copy_ways.h"
#include "server/transfer/engine_memory.h"

namespace kvloft {

// Where a region lies in the daemon's address space.
struct DeviceRegion {
  uint64_t begin = 0;
  // The end address of each allocation that the region spans, in ascending order.
  std::vector<uint64_t> allocation_ends;
};

// A stretch is a span of host memory that one copy may cover. It lies within one pinned slab (one
// registration with the driver), or outside all of them.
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
  uint64_t allocation = 0;             // It is equal for ranges of the same allocation.
  const std::byte* stretch = nullptr;  // It is equal for ranges of the same stretch.
  bool pinned = false;
  uint64_t device = 0;
  std::byte* host = nullptr;
  uint64_t size_bytes = 0;  // The size of one row.
  uint64_t rows = 1;
  uint64_t device_pitch_bytes = 0;
  uint64_t host_pitch_bytes = 0;
};

// Copies of one row each, stored as the three arrays that cuMemcpyBatchAsync takes.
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

// Each entry becomes one DMA descriptor. The entries may run in any order.
struct CopyPlan {
  // Returns how many bytes go that way.
  uint64_t BytesBy(CopyWay way) const;

  PlainCopies batched;
  PlainCopies single;
  std::vector<DmaRange> strided;  // These go in a strided batch.
  std::vector<DmaRange> two_d;
};

using StretchAt = absl::FunctionRef<HostStretch(const std::byte*)>;

// The driver refuses a copy that spans two registrations, so ranges are cut where stretches end. It
// guarantees nothing for a copy that spans two allocations, so they are cut there too.
CopyPlan PlanCopies(absl::Span<const DeviceRegion> regions, absl::Span<const CopyRange> ranges,
                    StretchAt stretch_at, const CopyChoices& choices);

// The last step of PlanCopies, for ranges that have already been cut.
void AddToPlan(absl::Span<const DmaRange> ranges, const CopyChoices& choices, CopyPlan& plan);

}  // namespace kvloft
