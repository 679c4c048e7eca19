// The listening sockets of one HOST:PORT.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/unique_fd.h"

namespace kvloft {

struct TcpListener {
  Address address;                // It has the port that was actually bound.
  std::vector<UniqueFd> sockets;  // One non-blocking socket for each address of the host.
};

// Returns AlreadyExists if the port is taken on any address of the host, and InvalidArgument if the
// host is not this machine.
absl::StatusOr<TcpListener> ListenOnTcp(const Address& address);

}  // namespace kvloft
