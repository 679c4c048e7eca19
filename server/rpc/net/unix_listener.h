// A Unix address that this daemon alone has: the gRPC socket, the descriptor socket and the lock
// file that tells a live daemon's sockets from those that a crash left behind.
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
  // Creates missing folders. AlreadyExists if a live process has the address, InvalidArgument if
  // the path cannot be used.
  static absl::StatusOr<std::unique_ptr<UnixListener>> Open(const Address& address,
                                                            const SocketAccess& access);
  // Removes its files.
  ~UnixListener();

  // Both are listening and non-blocking.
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
  // With the inode of each: if the folder was cleaned, the path may be another daemon's by now.
  std::vector<std::pair<std::string, ino_t>> files_;
};

}  // namespace kvloft
