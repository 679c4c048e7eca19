#include "server/numa/sockets.h"

#include <algorithm>
#include <utility>

namespace kvloft {

Sockets::Sockets(std::vector<Socket> sockets) : sockets_(std::move(sockets)) {
  for (Socket& socket : sockets_) {
    if (socket.cpus.empty()) socket = {.nodes = socket.nodes};
  }
}

absl::Span<const int> Sockets::CpusNear(int node) const {
  const std::optional<uint32_t> socket = OfNode(node);
  if (!socket) return {};
  return sockets_[*socket].cpus;
}

std::vector<uint64_t> Sockets::ZoneEnds(uint64_t pool_bytes) const {
  uint64_t total_mib = 0;
  for (const Socket& socket : sockets_) total_mib += socket.memory_bytes / kMiB;
  if (total_mib == 0) return {};
  const uint64_t steps = pool_bytes / kZoneStepBytes;
  std::vector<uint64_t> ends;
  for (uint64_t so_far_mib = 0; const Socket& socket : sockets_) {
    so_far_mib += socket.memory_bytes / kMiB;
    const uint64_t end_step = (steps * so_far_mib + total_mib / 2) / total_mib;
    ends.push_back(end_step == steps && so_far_mib > 0 ? pool_bytes : end_step * kZoneStepBytes);
  }
  const auto divides = [pool_bytes](uint64_t end) { return end > 0 && end < pool_bytes; };
  if (std::ranges::none_of(ends, divides)) return {};
  return ends;
}

std::optional<uint32_t> Sockets::ForStore(int node, absl::Span<const int> gpu_nodes,
                                          uint32_t slices) const {
  const std::optional<uint32_t> socket = OfNode(node);
  if (!socket || sockets_[*socket].memory_nodes.empty()) return std::nullopt;
  const auto is_here = [&](int gpu_node) { return OfNode(gpu_node) == socket; };
  const size_t gpus_here = std::ranges::count_if(gpu_nodes, is_here);
  // There is no preference in two cases. An engine that must span sockets reads every chunk from
  // both sides. And if no other socket has a GPU, this socket's GPUs fill the whole pool anyway.
  if (slices > gpus_here || gpus_here == gpu_nodes.size()) return std::nullopt;
  return socket;
}

std::optional<uint32_t> Sockets::OfNode(int node) const {
  if (sockets_.size() < 2) return std::nullopt;
  for (uint32_t index = 0; index < sockets_.size(); ++index) {
    if (std::ranges::count(sockets_[index].nodes, node) > 0) return index;
  }
  return std::nullopt;
}

}  // namespace kvloft
