#include "server/rpc/connections.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <utility>

#include "common/log.h"

namespace kvloft {
namespace {

constexpr size_t kMaxConnections = 4096;

// 0 unless `fd` is a socket.
ino_t SocketInode(int fd) {
  struct stat info{};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

}  // namespace

std::optional<int> Connections::Admit(const UniqueFd& connection) {
  if (inodes_.size() >= kMaxConnections) {
    absl::erase_if(inodes_,
                   [](const auto& known) { return SocketInode(known.first) != known.second; });
  }
  const bool was_full = std::exchange(full_, inodes_.size() >= kMaxConnections);
  if (full_ && !was_full) LogWarning("refusing connections while ", kMaxConnections, " are open");
  const int fd = full_ ? -1 : fcntl(connection.get(), F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return std::nullopt;
  inodes_[fd] = SocketInode(fd);
  return fd;
}

void Connections::Sever() {
  for (const auto& [fd, inode] : inodes_) {
    // The copy cannot change its meaning between the check and the shutdown.
    const UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (copy.valid() && SocketInode(copy.get()) == inode) shutdown(copy.get(), SHUT_RDWR);
  }
  inodes_.clear();
}

}  // namespace kvloft
