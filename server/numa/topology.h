// Finds the machine's sockets with hwloc. Any thread may call it.
#pragma once

#include "server/numa/sockets.h"

struct hwloc_topology;

namespace kvloft {

// `topology` must be loaded, and must include disallowed resources. Packages that share a NUMA node
// count as one socket.
Sockets SocketsOf(hwloc_topology* topology);

// Returns the sockets, restricted to the cgroup and the CPU affinity of the first caller. If that
// caller has a memory policy, as under numactl, no memory counts as usable, so the policy stays in
// force. The result is empty if hwloc fails.
const Sockets& ThisMachine();

}  // namespace kvloft
