// Where memory and threads belong on a machine with several sockets. Plain logic, and immutable.
//
// The unit is the socket and not the NUMA node, because the link between sockets is what limits
// DMA, and a sub-NUMA node has only some of its socket's memory channels.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "common/size.h"

namespace kvloft {

// CPUs and NUMA nodes go by the kernel's numbers.
inline constexpr int kUnknownNode = -1;

struct Socket {
  std::vector<int> nodes;  // All that a device may name as its own.
  // What this process may use.
  std::vector<int> cpus;
  std::vector<int> memory_nodes;
  uint64_t memory_bytes = 0;
};

class Sockets {
 public:
  // Zones end at multiples of this, so that no huge page or pinned slab spans two.
  static constexpr uint64_t kZoneStepBytes = 64 * kMiB;

  // With fewer than two sockets it has no wishes.
  Sockets() = default;
  // Whoever confines the daemon's CPUs to some sockets means its memory too.
  explicit Sockets(std::vector<Socket> sockets);

  absl::Span<const Socket> all() const { return sockets_; }

  // For the threads that serve a device on `node`. Empty if any CPU will do.
  absl::Span<const int> CpusNear(int node) const;

  // Where each socket's zone of a pool ends, in proportion to its memory. Empty unless at least two
  // get some.
  std::vector<uint64_t> ZoneEnds(uint64_t pool_bytes) const;

  // The socket for a store whose first slice comes from a GPU on `node`, or none to spread its
  // chunks over all. `gpu_nodes` has an entry for each of the machine's GPUs.
  std::optional<uint32_t> ForStore(int node, absl::Span<const int> gpu_nodes,
                                   uint32_t slices) const;

 private:
  std::optional<uint32_t> OfNode(int node) const;

  std::vector<Socket> sockets_;
};

}  // namespace kvloft
