// The listening sockets of one HOST:PORT.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/unique_fd.h"

namespace kvloft {

struct TcpListener {
  Address address;                // With the port that was bound.
  std::vector<UniqueFd> sockets;  // Non-blocking, one for each address of the host.
};

// AlreadyExists if the port is taken on any address of the host, InvalidArgument if the host is not
// this machine.
absl::StatusOr<TcpListener> ListenOnTcp(const Address& address);

}  // namespace kvloft
