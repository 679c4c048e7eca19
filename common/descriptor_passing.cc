#include "common/descriptor_passing.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "common/status.h"

namespace kvloft {
namespace {

struct alignas(cmsghdr) ControlBuffer {
  std::array<char, CMSG_SPACE(kMaxPacketDescriptors * sizeof(int))> bytes{};
};

absl::StatusOr<sockaddr_un> SocketAddress(const std::string& path) {
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof address.sun_path) {
    return InvalidArgument("the socket path ", path, " is too long");
  }
  std::memcpy(address.sun_path, path.c_str(), path.size() + 1);
  return address;
}

absl::Status Unavailable(absl::string_view what) {
  return absl::UnavailableError(ErrnoError(what).message());
}

}  // namespace

absl::StatusOr<UniqueFd> ConnectForPackets(const std::string& path, absl::Duration timeout) {
  KVLOFT_ASSIGN_OR_RETURN(const sockaddr_un address, SocketAddress(path));
  // A zero timeval would mean no limit.
  const timeval limit = absl::ToTimeval(std::max(timeout, absl::Microseconds(1)));
  const std::string failure = "cannot connect to " + path;
  UniqueFd fd(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (!fd.valid() || setsockopt(fd.get(), SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) != 0 ||
      setsockopt(fd.get(), SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) != 0 ||
      TEMP_FAILURE_RETRY(
          connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address)) != 0) {
    return Unavailable(failure);
  }
  return fd;
}

absl::Status SendPacket(int socket, absl::string_view data, absl::Span<const int> descriptors) {
  if (data.size() > kMaxPacketBytes || descriptors.size() > kMaxPacketDescriptors) {
    return InvalidArgument("a packet holds at most ", kMaxPacketBytes, " bytes and ",
                           kMaxPacketDescriptors, " descriptors, not ", data.size(), " and ",
                           descriptors.size());
  }
  iovec body{const_cast<char*>(data.data()), data.size()};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  ControlBuffer control;
  if (!descriptors.empty()) {
    const size_t size_bytes = descriptors.size() * sizeof(int);
    message.msg_control = control.bytes.data();
    message.msg_controllen = CMSG_SPACE(size_bytes);
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    header->cmsg_len = CMSG_LEN(size_bytes);
    std::memcpy(CMSG_DATA(header), descriptors.data(), size_bytes);
  }
  if (TEMP_FAILURE_RETRY(sendmsg(socket, &message, MSG_NOSIGNAL)) < 0) {
    return Unavailable("cannot send on the descriptor socket");
  }
  return absl::OkStatus();
}

absl::StatusOr<Packet> ReceivePacket(int socket) {
  Packet packet{.data = std::string(kMaxPacketBytes, '\0')};
  iovec body{packet.data.data(), packet.data.size()};
  ControlBuffer control;
  msghdr message{.msg_iov = &body,
                 .msg_iovlen = 1,
                 .msg_control = control.bytes.data(),
                 .msg_controllen = control.bytes.size()};
  const ssize_t size_bytes = TEMP_FAILURE_RETRY(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));
  if (size_bytes < 0) return Unavailable("cannot receive on the descriptor socket");
  for (cmsghdr* header = CMSG_FIRSTHDR(&message); header != nullptr;
       header = CMSG_NXTHDR(&message, header)) {
    if (header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) continue;
    for (size_t at = 0; at + sizeof(int) <= header->cmsg_len - CMSG_LEN(0); at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
      packet.descriptors.emplace_back(fd);
    }
  }
  if (size_bytes == 0) return absl::UnavailableError("the descriptor socket was closed");
  if ((message.msg_flags & MSG_TRUNC) != 0) {
    return InvalidArgument("a packet holds at most ", kMaxPacketBytes, " bytes");
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    return absl::ResourceExhaustedError("cannot take more descriptors; raise the open file limit");
  }
  packet.data.resize(size_bytes);
  return packet;
}

}  // namespace kvloft
