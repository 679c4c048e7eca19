#include "common/address.h"

#include <sys/un.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/status.h"

namespace kvloft {
namespace {

absl::StatusOr<Address> UnixAddress(absl::string_view path) {
  std::error_code error;
  Address address;
  address.socket_path = std::filesystem::absolute(std::string(path), error).string();
  if (error || path.empty() || absl::EndsWith(path, "/") || absl::StrContains(path, '\0')) {
    return InvalidArgument("'unix://", path,
                           "' names no socket file; write it like unix:///run/kvloft/kvloft.sock");
  }
  const size_t length = address.descriptor_socket_path().size();
  if (length >= sizeof(sockaddr_un::sun_path)) {
    return InvalidArgument("the socket path ", address.socket_path, " is too long; shorten it by ",
                           length + 1 - sizeof(sockaddr_un::sun_path), " characters");
  }
  address.target = "unix://" + address.socket_path;
  return address;
}

}  // namespace

absl::StatusOr<Address> ParseAddress(absl::string_view text) {
  if (absl::ConsumePrefix(&text, "unix://") || absl::ConsumePrefix(&text, "unix:")) {
    return UnixAddress(text);
  }
  const size_t colon = text.rfind(':');
  uint32_t port = 0;
  if (colon == absl::string_view::npos || colon == 0 || absl::StrContains(text, '/') ||
      !absl::SimpleAtoi(text.substr(colon + 1), &port) || port > 65535) {
    return InvalidArgument("'", text, "' is not an address; write unix://PATH or HOST:PORT");
  }
  return Address{.target = std::string(text)};
}

std::string DefaultSocketAddress() {
  if (geteuid() == 0 || access("/run/kvloft", W_OK) == 0 ||
      access("/run/kvloft/kvloft.sock", W_OK) == 0) {
    return "unix:///run/kvloft/kvloft.sock";
  }
  return absl::StrCat("unix:///tmp/kvloft-", geteuid(), "/kvloft.sock");
}

std::string DefaultClientAddress() {
  const char* address = std::getenv("KVLOFT_ADDRESS");
  return address != nullptr && *address != '\0' ? address : DefaultSocketAddress();
}

}  // namespace kvloft
