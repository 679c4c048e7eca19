// Finds the machine's sockets with hwloc. Any thread may call it.
#pragma once

#include "server/numa/sockets.h"

struct hwloc_topology;

namespace kvloft {

// Of a loaded topology that includes what is disallowed. Packages that share a NUMA node count as
// one socket.
Sockets SocketsOf(hwloc_topology* topology);

// Within the cgroup and the affinity of the first caller. If that has a memory policy, as under
// numactl, no memory counts as usable, so the policy stays in force. Empty if hwloc fails.
const Sockets& ThisMachine();

}  // namespace kvloft
