#include "server/rpc/net/tcp_listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <memory>
#include <set>
#include <string>

#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {
namespace {

struct SocketOption {
  int level;
  int name;
  int value;
};

// Accepted connections inherit these options. TCP keepalive ends the attachment of a vanished host
// after 2 minutes and, unlike gRPC's pings, spares a client that is only stopped. SO_REUSEPORT is
// left out, because it would let two daemons share a port unnoticed.
constexpr SocketOption kSocketOptions[] = {
    {SOL_SOCKET, SO_REUSEADDR, 1},    {IPPROTO_TCP, TCP_NODELAY, 1},
    {SOL_SOCKET, SO_KEEPALIVE, 1},    {IPPROTO_TCP, TCP_KEEPIDLE, 60},
    {IPPROTO_TCP, TCP_KEEPINTVL, 10}, {IPPROTO_TCP, TCP_KEEPCNT, 6},
    {IPPROTO_IPV6, IPV6_V6ONLY, 0}};

in_port_t& PortOf(sockaddr* address) {
  return address->sa_family == AF_INET6 ? reinterpret_cast<sockaddr_in6*>(address)->sin6_port
                                        : reinterpret_cast<sockaddr_in*>(address)->sin_port;
}

// Writes the port that was bound back into `entry`.
absl::StatusOr<UniqueFd> Listen(addrinfo& entry) {
  UniqueFd fd(socket(entry.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return ErrnoError("cannot open a socket");
  for (const SocketOption& option : kSocketOptions) {
    // Errors are ignored: no option is essential, and the last one does not exist for IPv4.
    setsockopt(fd.get(), option.level, option.name, &option.value, sizeof option.value);
  }
  if (bind(fd.get(), entry.ai_addr, entry.ai_addrlen) == 0 && listen(fd.get(), SOMAXCONN) == 0 &&
      getsockname(fd.get(), entry.ai_addr, &entry.ai_addrlen) == 0) {
    return fd;
  }
  if (errno != EADDRINUSE) return ErrnoError("cannot bind");
  return absl::AlreadyExistsError("the port is already in use; choose another, or 0 for any");
}

}  // namespace

absl::StatusOr<TcpListener> ListenOnTcp(const Address& address) {
  const size_t colon = address.target.rfind(':');
  const std::string host = address.target.substr(0, colon);
  const std::string bare_host(absl::StripSuffix(absl::StripPrefix(host, "["), "]"));
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error = getaddrinfo(bare_host.c_str(), &address.target[colon + 1], &hints, &first);
  if (error != 0) {
    return InvalidArgument("cannot resolve ", host, ": ", gai_strerror(error),
                           "; use an address of this machine");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(first, freeaddrinfo);

  TcpListener listener;
  in_port_t port = PortOf(first->ai_addr);
  absl::Status failure;
  std::set<std::string> seen;  // A hosts file may list one address twice.
  for (addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    if (!seen.emplace(reinterpret_cast<char*>(entry->ai_addr), entry->ai_addrlen).second) continue;
    PortOf(entry->ai_addr) = port;
    absl::StatusOr<UniqueFd> socket = Listen(*entry);
    if (absl::IsAlreadyExists(socket.status())) return socket.status();
    // `localhost` also names ::1 on a machine without IPv6, so one address that works is enough.
    failure.Update(socket.status());
    if (!socket.ok()) continue;
    port = PortOf(entry->ai_addr);
    listener.sockets.push_back(*std::move(socket));
  }
  if (listener.sockets.empty()) {
    return InvalidArgument(failure.message(),
                           "; use an address of this machine and a port above 1023");
  }
  listener.address.target = absl::StrCat(host, ":", ntohs(port));
  return listener;
}

}  // namespace kvloft
