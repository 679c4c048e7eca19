#include "server/access/access_options.h"

#include <arpa/inet.h>

#include <string>

#include "absl/strings/match.h"

namespace kvloft {

bool ReachesBeyondLoopback(const Address& address) {
  if (address.is_unix()) return false;
  const std::string host = address.target.substr(0, address.target.rfind(':'));
  if (in_addr ipv4{}; inet_pton(AF_INET, host.c_str(), &ipv4) == 1) {
    return ntohl(ipv4.s_addr) >> IN_CLASSA_NSHIFT != IN_LOOPBACKNET;
  }
  return host != "[::1]" && !absl::EqualsIgnoreCase(host, "localhost");
}

}  // namespace kvloft
