// Packets with file descriptors attached, over a SOCK_SEQPACKET Unix socket.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "common/unique_fd.h"

namespace kvloft {

inline constexpr size_t kMaxPacketBytes = size_t{128} << 10;
inline constexpr size_t kMaxPacketDescriptors = 253;  // The kernel's SCM_MAX_FD.

struct Packet {
  std::string data;
  std::vector<UniqueFd> descriptors;
};

// Connecting, and each later send and receive, gives up after `timeout`.
absl::StatusOr<UniqueFd> ConnectForPackets(const std::string& path, absl::Duration timeout);

absl::Status SendPacket(int socket, absl::string_view data, absl::Span<const int> descriptors);
// Unavailable if the peer has closed or the wait timed out. `data` must not be empty, because an
// empty packet reads like a closed socket.
absl::StatusOr<Packet> ReceivePacket(int socket);

}  // namespace kvloft
