// Where the daemon listens, and where clients look for it.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

struct Address {
  // "unix://PATH" with an absolute path, or "HOST:PORT". gRPC takes either as it is.
  std::string target;
  // Empty for TCP.
  std::string socket_path;

  bool is_unix() const { return !socket_path.empty(); }
  std::string descriptor_socket_path() const { return socket_path + ".fd"; }
};

absl::StatusOr<Address> ParseAddress(absl::string_view text);

// unix:///run/kvloft/kvloft.sock for root and for anyone who may write to that folder or that
// socket; otherwise unix:///tmp/kvloft-UID/kvloft.sock.
std::string DefaultSocketAddress();

// $KVLOFT_ADDRESS, or else the default socket.
std::string DefaultClientAddress();

}  // namespace kvloft
