#include "server/numa/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <map>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "server/numa/binding.h"

namespace kvloft {
namespace {

using Bitmap = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;

std::vector<hwloc_obj_t> NodesInKernelOrder(hwloc_topology_t topology) {
  std::vector<hwloc_obj_t> nodes;
  for (hwloc_obj_t node = nullptr;
       (node = hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_NUMANODE, node)) != nullptr;) {
    nodes.push_back(node);
  }
  std::ranges::sort(nodes, {}, &hwloc_obj::os_index);
  return nodes;
}

// Returns the node's package or, if several packages share the node, the object that contains them.
hwloc_obj_t SocketOf(hwloc_topology_t topology, hwloc_obj_t node) {
  hwloc_obj_t package = hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_PACKAGE, node);
  return package != nullptr ? package : node->parent;
}

std::vector<int> AllowedCpus(hwloc_topology_t topology, hwloc_const_cpuset_t cpus) {
  std::vector<int> allowed;
  for (int cpu = hwloc_bitmap_first(cpus); cpu >= 0; cpu = hwloc_bitmap_next(cpus, cpu)) {
    if (hwloc_bitmap_isset(hwloc_topology_get_allowed_cpuset(topology), cpu) != 0) {
      allowed.push_back(cpu);
    }
  }
  return allowed;
}

Sockets WithinThisThreadsBindings(const Sockets& machine) {
  const std::vector<int> own_cpus = CpusOfThisThread();
  const bool has_policy = HasMemoryPolicy();
  std::vector<Socket> sockets(machine.all().begin(), machine.all().end());
  for (Socket& socket : sockets) {
    std::erase_if(socket.cpus, [&](int cpu) { return !std::ranges::binary_search(own_cpus, cpu); });
    if (has_policy) socket = {.nodes = socket.nodes, .cpus = socket.cpus};
  }
  return Sockets(std::move(sockets));
}

Sockets Discover() {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) return {};
  const absl::Cleanup destroy = [topology] { hwloc_topology_destroy(topology); };
  // Reading each core's caches would take most of the time.
  hwloc_topology_set_cache_types_filter(topology, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_flags(
      topology, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(topology) != 0) return {};
  return WithinThisThreadsBindings(SocketsOf(topology));
}

}  // namespace

Sockets SocketsOf(hwloc_topology* topology) {
  std::map<int, Socket> by_first_cpu;
  const Bitmap served_cpus(hwloc_bitmap_alloc(), hwloc_bitmap_free);
  for (hwloc_obj_t node : NodesInKernelOrder(topology)) {
    // The kernel numbers ordinary memory first. A later node for the same CPUs, or for no CPUs, is
    // CXL memory, persistent memory or a GPU's memory.
    if (hwloc_bitmap_iszero(node->cpuset) != 0 ||
        hwloc_bitmap_intersects(node->cpuset, served_cpus.get()) != 0) {
      continue;
    }
    hwloc_bitmap_or(served_cpus.get(), served_cpus.get(), node->cpuset);
    const hwloc_const_cpuset_t cpus = SocketOf(topology, node)->cpuset;
    Socket& socket = by_first_cpu[hwloc_bitmap_first(cpus)];
    socket.cpus = AllowedCpus(topology, cpus);
    socket.nodes.push_back(node->os_index);
    const uint64_t memory_bytes = node->attr->numanode.local_memory;
    if (memory_bytes > 0 &&
        hwloc_bitmap_isset(hwloc_topology_get_allowed_nodeset(topology), node->os_index) != 0) {
      socket.memory_nodes.push_back(node->os_index);
      socket.memory_bytes += memory_bytes;
    }
  }
  std::vector<Socket> sockets;
  sockets.reserve(by_first_cpu.size());
  for (auto& [cpu, socket] : by_first_cpu) sockets.push_back(std::move(socket));
  return Sockets(std::move(sockets));
}

const Sockets& ThisMachine() {
  static const auto* const sockets = new Sockets(Discover());
  return *sockets;
}

}  // namespace kvloft
