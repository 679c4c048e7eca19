// Sizes, times, addresses and folders as people write them. Each reader gets the whole input.

#include "server/config/values.h"

#include <sys/un.h>

#include <cmath>

#include "common/size.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {
namespace {

template <typename T>
bool Accepted(const absl::StatusOr<T>& result) {
  Require(result.ok() || absl::IsInvalidArgument(result.status()), "a refusal is InvalidArgument");
  return result.ok();
}

bool CheckSize(const std::string& text) {
  const absl::StatusOr<uint64_t> size_bytes = ParseSize(text);
  if (!Accepted(size_bytes)) return false;
  Require(*size_bytes <= uint64_t{1} << 53, "a size is at most 8PiB");
  Require(Required(ParseSize(ExactSize(*size_bytes)), "an exact size can be read") == *size_bytes,
          "an exact size loses nothing");
  const double rounded = Required(ParseSize(FormatSize(*size_bytes)), "a shown size can be read");
  Require(std::abs(rounded - *size_bytes) <= 1 + *size_bytes / 1000.0, "a shown size is close");
  return true;
}

bool CheckDuration(const std::string& text) {
  const absl::StatusOr<absl::Duration> duration = ReadDuration(text);
  if (!Accepted(duration)) return false;
  Require(*duration > absl::ZeroDuration() && *duration < absl::InfiniteDuration(),
          "a time is positive and finite");
  Require(Required(ReadDuration(absl::FormatDuration(*duration)), "a shown time can be read") ==
              *duration,
          "a shown time loses nothing");
  return true;
}

bool CheckAddress(const std::string& text) {
  const absl::StatusOr<Address> address = ParseAddress(text);
  Require(!Accepted(ReadListenAddress(text)) || address.ok(), "a client can name any listener");
  if (!Accepted(address)) return false;
  Require(
      Required(ParseAddress(address->target), "a target is an address").target == address->target,
      "a target stands for itself");
  if (!address->is_unix()) return true;
  Require(address->socket_path.starts_with('/'), "a socket's path is absolute");
  Require(address->socket_path.find('\0') == std::string::npos, "the kernel sees the whole path");
  Require(address->descriptor_socket_path().size() < sizeof(sockaddr_un::sun_path),
          "both sockets' paths fit");
  return true;
}

void CheckFolder(const std::string& text) {
  const absl::StatusOr<std::string> folder = ReadFolder(text);
  if (!Accepted(folder)) return;
  Require(folder->starts_with('/'), "a folder is absolute");
  Require(Required(ReadFolder(*folder), "a folder can be read again") == *folder,
          "a folder stands for itself");
}

bool Run(absl::string_view input) {
  const std::string text(input);
  CheckFolder(text);
  Accepted(ReadMetricsAddress(text));
  const bool size = CheckSize(text);
  const bool duration = CheckDuration(text);
  return CheckAddress(text) || size || duration;
}

std::vector<std::string> Seeds() {
  return {"64GiB", "64 Gi",   "1.5tb",          "64e9",       "68719476736",
          "250ms", "1h30m",   "127.0.0.1:7464", "[::1]:7464", "unix:///run/kvloft/kvloft.sock",
          "7d",    "unix:~/a"};
}

const bool registered = Register({"values", Run, Seeds});

}  // namespace
}  // namespace kvloft::fuzz
