#include "server/rpc/net/connections.h"

#include <fcntl.h>
#include <linux/sockios.h>
#include <netdb.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <string>
#include <utility>

#include "common/log.h"
#include "common/status.h"
#include "server/rpc/limits/stall_watch.h"

namespace kvloft {
namespace {

constexpr absl::Duration kWarningInterval = absl::Seconds(10);

struct Remote {
  std::string name;
  std::shared_ptr<const UnixUser> user;
};

absl::StatusOr<Remote> RemoteOf(int socket) {
  sockaddr_storage storage{};
  auto* const address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size_bytes = sizeof storage;
  if (getpeername(socket, address, &size_bytes) != 0) return ErrnoError("it has left");
  if (storage.ss_family == AF_UNIX) {
    KVLOFT_ASSIGN_OR_RETURN(const UnixUser user, UserOfSocket(socket));
    return Remote{absl::StrCat("user ", user.uid), std::make_shared<const UnixUser>(user)};
  }
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(address, size_bytes, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  return Remote{host.data()};
}

// Returns 0 unless `fd` is a socket.
ino_t SocketInode(int fd) {
  struct stat info{};
  return fstat(fd, &info) == 0 && S_ISSOCK(info.st_mode) ? info.st_ino : 0;
}

// Returns 0 unless the socket's send buffer is full.
int UnsentBytes(int fd) {
  pollfd writable{.fd = fd, .events = POLLOUT};
  int bytes = 0;
  return poll(&writable, 1, 0) == 0 && ioctl(fd, SIOCOUTQ, &bytes) == 0 ? bytes : 0;
}

void Disconnect(int fd, ino_t inode) {
  // gRPC may close `fd` at any time and the number may be reused, so check and shut down a
  // duplicate.
  const UniqueFd copy(fcntl(fd, F_DUPFD_CLOEXEC, 0));
  if (copy.valid() && SocketInode(copy.get()) == inode) shutdown(copy.get(), SHUT_RDWR);
}

}  // namespace

Connections::Connections(uint64_t limit)
    : unix_limiter_(limit, "connections of a user", "close some"),
      tcp_limiter_(limit, "connections of a host", "close some") {}

std::optional<int> Connections::Admit(const UniqueFd& connection) {
  const absl::StatusOr<Remote> remote = RemoteOf(connection.get());
  if (!remote.ok()) return std::nullopt;
  FairLimiter& limiter = remote->user != nullptr ? unix_limiter_ : tcp_limiter_;
  MutexLock lock(mutex_);
  absl::StatusOr<FairLimiter::Permit> permit = limiter.Take(remote->name);
  if (!permit.ok()) {
    if (clock_.Now() >= next_warning_) {
      LogWarning("refusing ", remote->name, ": ", permit.status().message());
      next_warning_ = clock_.Now() + kWarningInterval;
    }
    return std::nullopt;
  }
  const int fd = fcntl(connection.get(), F_DUPFD_CLOEXEC, 0);
  if (fd < 0) return std::nullopt;
  open_[fd] = {.inode = SocketInode(fd), .permit = *std::move(permit)};
  MutexLock users_lock(users_mutex_);
  users_[fd] = remote->user;
  return fd;
}

std::shared_ptr<const UnixUser> Connections::UserOf(int fd) const {
  MutexLock lock(users_mutex_);
  const auto found = users_.find(fd);
  return found == users_.end() ? nullptr : found->second;
}

void Connections::Sweep() {
  const absl::Time now = clock_.Now();
  MutexLock lock(mutex_);
  absl::erase_if(open_,
                 [](const auto& each) { return SocketInode(each.first) != each.second.inode; });
  for (auto& [fd, open] : open_) {
    const int unsent_bytes = UnsentBytes(fd);
    if (std::exchange(open.unsent_bytes, unsent_bytes) != unsent_bytes || unsent_bytes == 0) {
      open.unchanged_since = now;
    } else if (now - open.unchanged_since >= StallWatch::kLimit) {
      LogWarning("closing a connection whose client has read nothing for ",
                 absl::FormatDuration(StallWatch::kLimit));
      Disconnect(fd, open.inode);
      open.unchanged_since = now;
    }
  }
}

void Connections::DisconnectAll() {
  MutexLock lock(mutex_);
  for (const auto& [fd, open] : open_) Disconnect(fd, open.inode);
}

}  // namespace kvloft
