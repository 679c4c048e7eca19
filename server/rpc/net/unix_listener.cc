#include "server/rpc/net/unix_listener.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <filesystem>

#include "common/status.h"

namespace kvloft {
namespace {

constexpr mode_t kOwnerAndGroup = 0660;
constexpr int kLockAttempts = 8;

// ParseAddress has checked that the path fits.
sockaddr_un SocketAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  path.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

UniqueFd NewSocket(int type) {
  return UniqueFd(socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
}

absl::Status MakeFolder(const std::filesystem::path& folder) {
  std::error_code error;
  const bool created = std::filesystem::create_directories(folder, error);
  if (error) return InvalidArgument("cannot create ", folder.string(), ": ", error.message());
  if (folder.filename() != absl::StrCat("kvloft-", geteuid())) return absl::OkStatus();

  // The default folder is in /tmp, where anyone could have created it first to impersonate the
  // daemon.
  struct stat info{};
  if (lstat(folder.c_str(), &info) != 0) return ErrnoError("cannot read ", folder.string());
  if (info.st_uid != geteuid()) {
    return InvalidArgument(folder.string(), " belongs to user ", info.st_uid,
                           ", who could replace the socket");
  }
  if (created && chmod(folder.c_str(), 0750) != 0) {
    return ErrnoError("cannot set the mode of ", folder.string());
  }
  return absl::OkStatus();
}

// Removes a socket that a crash left behind. The lock proves that no daemon is using it, but
// another program might be, so it tries to connect first.
absl::Status RemoveLeftover(const std::string& path, int type) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return absl::OkStatus();
  if (!S_ISSOCK(info.st_mode)) return InvalidArgument(path, " exists and is not a socket");
  const sockaddr_un address = SocketAddress(path);
  const UniqueFd probe = NewSocket(type);
  if (connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0 ||
      errno == EAGAIN || errno == EPROTOTYPE) {
    return absl::AlreadyExistsError(absl::StrCat("another process is listening on ", path));
  }
  if (errno != ECONNREFUSED || unlink(path.c_str()) != 0) {
    return ErrnoError("cannot replace ", path);
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<UnixListener>> UnixListener::Open(const Address& address,
                                                                 const SocketAccess& access) {
  std::unique_ptr<UnixListener> listener(new UnixListener(access));
  const absl::Status status = listener->Listen(address);
  if (status.ok()) return listener;
  if (absl::IsAlreadyExists(status)) {
    return absl::AlreadyExistsError(
        absl::StrCat(status.message(), "; stop it, or choose another path"));
  }
  return InvalidArgument(status.message(), "; choose another path");
}

UnixListener::~UnixListener() {
  // Remove the files in reverse order, so that the lock file goes last.
  for (; !files_.empty(); files_.pop_back()) {
    const auto& [path, inode] = files_.back();
    struct stat info{};
    if (lstat(path.c_str(), &info) == 0 && info.st_ino == inode) unlink(path.c_str());
  }
}

absl::Status UnixListener::Listen(const Address& address) {
  const std::string& path = address.socket_path;
  KVLOFT_RETURN_IF_ERROR(MakeFolder(std::filesystem::path(path).parent_path()));
  KVLOFT_RETURN_IF_ERROR(Lock(path + ".lock"));
  KVLOFT_RETURN_IF_ERROR(RemoveLeftover(path, SOCK_STREAM));
  KVLOFT_RETURN_IF_ERROR(RemoveLeftover(address.descriptor_socket_path(), SOCK_SEQPACKET));

  KVLOFT_ASSIGN_OR_RETURN(descriptor_socket_,
                          ListenAt(address.descriptor_socket_path(), SOCK_SEQPACKET));
  KVLOFT_ASSIGN_OR_RETURN(grpc_socket_, ListenAt(path, SOCK_STREAM));
  return absl::OkStatus();
}

// Nobody can connect before listen(), and by then the socket has its group and mode.
absl::StatusOr<UniqueFd> UnixListener::ListenAt(const std::string& path, int type) {
  const sockaddr_un name = SocketAddress(path);
  UniqueFd fd = NewSocket(type);
  if (bind(fd.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0) {
    return ErrnoError("cannot create ", path);
  }
  KVLOFT_RETURN_IF_ERROR(OwnSocket(path));
  if (listen(fd.get(), SOMAXCONN) != 0) return ErrnoError("cannot listen on ", path);
  return fd;
}

absl::Status UnixListener::Lock(const std::string& path) {
  // A daemon removes the lock file when it stops, so our lock counts only if the path still leads
  // to the file that we locked.
  for (int attempt = 0; attempt < kLockAttempts; ++attempt) {
    lock_ = UniqueFd(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, kOwnerAndGroup));
    if (!lock_.valid()) return ErrnoError("cannot create ", path);
    if (flock(lock_.get(), LOCK_EX | LOCK_NB) != 0) {
      if (errno == EWOULDBLOCK) break;
      return ErrnoError("cannot lock ", path);
    }
    struct stat locked{};
    struct stat named{};
    if (fstat(lock_.get(), &locked) != 0) return ErrnoError("cannot read ", path);
    if (lstat(path.c_str(), &named) != 0 || named.st_ino != locked.st_ino) continue;
    // A daemon's lock file is empty. Any other file is not ours to remove.
    if (S_ISREG(locked.st_mode) && locked.st_size == 0) files_.emplace_back(path, locked.st_ino);
    return absl::OkStatus();
  }
  return absl::AlreadyExistsError("another kvloft daemon is already running there");
}

absl::Status UnixListener::OwnSocket(const std::string& path) {
  struct stat info{};
  if (lstat(path.c_str(), &info) != 0) return ErrnoError("cannot read ", path);
  files_.emplace_back(path, info.st_ino);
  if (access_.group && lchown(path.c_str(), -1, *access_.group) != 0) {
    return ErrnoError("cannot give ", path, " to socket-group ", *access_.group,
                      ", which the daemon's user must be in");
  }
  if (chmod(path.c_str(), access_.mode) != 0) return ErrnoError("cannot set the mode of ", path);
  return absl::OkStatus();
}

}  // namespace kvloft
