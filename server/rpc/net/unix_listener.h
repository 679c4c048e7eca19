// Exclusive ownership of a Unix address: the gRPC socket, the descriptor socket, and a lock file
// that distinguishes a live daemon's sockets from those that a crash left behind.
#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"
#include "common/unique_fd.h"
#include "server/access/access_options.h"

namespace kvloft {

class UnixListener {
 public:
  // Creates missing folders. Returns AlreadyExists if a live process owns the address, and
  // InvalidArgument if the path cannot be used.
  static absl::StatusOr<std::unique_ptr<UnixListener>> Open(const Address& address,
                                                            const SocketAccess& access);
  // Removes the sockets and the lock file.
  ~UnixListener();

  // Both sockets are listening and non-blocking.
  int grpc_socket() const { return grpc_socket_.get(); }
  int descriptor_socket() const { return descriptor_socket_.get(); }

 private:
  explicit UnixListener(const SocketAccess& access) : access_(access) {}
  absl::Status Listen(const Address& address);
  absl::StatusOr<UniqueFd> ListenAt(const std::string& path, int type);
  absl::Status Lock(const std::string& path);
  absl::Status OwnSocket(const std::string& path);

  const SocketAccess access_;
  UniqueFd lock_;
  UniqueFd grpc_socket_;
  UniqueFd descriptor_socket_;
  // The files to remove, each with its inode. If the folder was cleaned in the meantime, a path may
  // now belong to another daemon.
  std::vector<std::pair<std::string, ino_t>> files_;
};

}  // namespace kvloft
