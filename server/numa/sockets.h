// Decides where memory and threads belong on a machine with several CPU sockets. It makes no system
// calls and is immutable, so any thread may call it.
//
// The unit is the socket rather than the NUMA node, because the link between sockets is what limits
// DMA, and a sub-NUMA node has only some of its socket's memory channels.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "common/size.h"

namespace kvloft {

// CPUs and NUMA nodes are identified by the kernel's numbers.
inline constexpr int kUnknownNode = -1;

struct Socket {
  std::vector<int> nodes;  // All of the socket's nodes, any of which a device may report.
  // The fields below cover only what this process is allowed to use.
  std::vector<int> cpus;
  std::vector<int> memory_nodes;
  uint64_t memory_bytes = 0;
};

class Sockets {
 public:
  // A zone is the part of the pool on one socket. Zones end at multiples of this size, so that no
  // huge page or pinned slab spans two.
  static constexpr uint64_t kZoneStepBytes = 64 * kMiB;

  // With fewer than two sockets, no method states a preference.
  Sockets() = default;
  // A socket on which the daemon may use no CPU also gets none of its memory.
  explicit Sockets(std::vector<Socket> sockets);

  absl::Span<const Socket> all() const { return sockets_; }

  // Returns the CPUs for the threads that serve a device on `node`, or none if any CPU will do.
  absl::Span<const int> CpusNear(int node) const;

  // Divides a pool among the sockets in proportion to their memory, and returns where each zone
  // ends. The result is empty unless at least two sockets get a zone.
  std::vector<uint64_t> ZoneEnds(uint64_t pool_bytes) const;

  // Returns the socket for a store whose first slice comes from a GPU on `node`, or nothing if its
  // chunks should be spread over all sockets. `gpu_nodes` has the node of each of the machine's
  // GPUs.
  std::optional<uint32_t> ForStore(int node, absl::Span<const int> gpu_nodes,
                                   uint32_t slices) const;

 private:
  std::optional<uint32_t> OfNode(int node) const;

  std::vector<Socket> sockets_;
};

}  // namespace kvloft
