#include "server/config/values.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "common/duration.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr uint64_t kSmallestChunkBytes = 4 * kKiB;
constexpr int kMaxThreads = 256;
constexpr size_t kMaxNameLength = 64;
constexpr absl::Duration kLongestDuration = absl::Hours(100 * 365 * 24);

// Accepts a host name, an IPv4 address, or an IPv6 address in brackets.
bool IsHost(absl::string_view host) {
  const bool bracketed = absl::ConsumePrefix(&host, "[") && absl::ConsumeSuffix(&host, "]");
  return !host.empty() && std::ranges::all_of(host, [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(bracketed ? ":.%" : ".-_", c);
  });
}

// Accepts digits only. SimpleAtoi alone would also accept a sign and spaces, which the listeners
// reject.
bool IsPort(absl::string_view port) {
  uint32_t number = 0;
  return std::ranges::all_of(port, absl::ascii_isdigit) && absl::SimpleAtoi(port, &number) &&
         number <= 65535;
}

bool IsHostAndPort(absl::string_view text) {
  const size_t colon = text.rfind(':');
  return colon != absl::string_view::npos && IsHost(text.substr(0, colon)) &&
         IsPort(text.substr(colon + 1));
}

}  // namespace

absl::StatusOr<uint64_t> ReadCapacity(const std::string& text) {
  KVLOFT_ASSIGN_OR_RETURN(const uint64_t size_bytes, ParseSize(text));
  if (size_bytes < kSmallestChunkBytes) {
    return InvalidArgument("'", text, "' is ", size_bytes, " bytes, and the smallest chunk is ",
                           FormatSize(kSmallestChunkBytes),
                           "; write a larger size with its unit, such as 64GiB");
  }
  return size_bytes;
}

absl::StatusOr<std::string> ReadFolder(const std::string& text) {
  std::string path = text;
  const char* home = std::getenv("HOME");
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) path.replace(0, 1, home);
  // A path with one of these prefixes would silently create an oddly named folder in the working
  // directory.
  for (const absl::string_view start : {"$", "~", "\"", "'", "\u201C", "\u2018", "\u00A0"}) {
    if (absl::StartsWith(path, start)) {
      return InvalidArgument("'", text, "' starts with '", start,
                             "', which is taken literally; write the folder's full path");
    }
  }
  if (absl::StrContains(path, "://") || std::ranges::any_of(path, absl::ascii_iscntrl)) {
    return InvalidArgument("'", text, "' is not a folder; write a path such as /mnt/nvme0/kvloft");
  }
  std::error_code error;
  path = std::filesystem::absolute(path, error).string();
  if (error) return InvalidArgument("'", text, "': ", error.message(), "; write the full path");
  while (path.size() > 1 && path.ends_with('/')) path.pop_back();
  if (path.ends_with(' ')) return InvalidArgument("'", text, "' ends in a space; remove it");
  return path;
}

absl::StatusOr<Address> ReadListenAddress(const std::string& text) {
  KVLOFT_ASSIGN_OR_RETURN(Address address, ParseAddress(text));
  if (!address.is_unix() && !IsHostAndPort(text)) {
    return InvalidArgument("'", text, "' is not HOST:PORT; write it like 127.0.0.1:7464 or ",
                           "[::1]:7464, and give each address on its own");
  }
  return address;
}

absl::StatusOr<std::optional<std::string>> ReadMetricsAddress(const std::string& text) {
  // Tools that follow YAML 1.1 save "off" as "false" or "no".
  for (const absl::string_view off : {"off", "false", "no"}) {
    if (absl::EqualsIgnoreCase(text, off)) return std::optional<std::string>();
  }
  if (!IsHostAndPort(text)) {
    return InvalidArgument("'", text, "' is not HOST:PORT; write 127.0.0.1:9464 for this machine, ",
                           "0.0.0.0:9464 for every network, or off");
  }
  return std::optional(text);
}

absl::StatusOr<int> ReadThreads(const std::string& text) {
  int threads = 0;
  if (!absl::SimpleAtoi(text, &threads) || threads < 1 || threads > kMaxThreads) {
    return InvalidArgument("'", text, "' is not a number of threads; write a whole number from 1 ",
                           "to ", kMaxThreads);
  }
  return threads;
}

absl::StatusOr<int> ReadCount(const std::string& text) {
  int count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < 1) {
    return InvalidArgument("'", text, "' is not a count; write a whole number from 1");
  }
  return count;
}

absl::StatusOr<absl::Duration> ReadDuration(const std::string& text) {
  return ParseDuration(text, kLongestDuration);
}

absl::StatusOr<bool> ReadSwitch(const std::string& text) {
  if (absl::EqualsIgnoreCase(text, "on")) return true;
  if (absl::EqualsIgnoreCase(text, "off")) return false;
  if (bool value = false; absl::SimpleAtob(text, &value)) return value;
  return InvalidArgument("'", text, "' is neither true nor false; write one of them");
}

absl::StatusOr<Policy> ReadPolicy(const std::string& text) {
  KVLOFT_ASSIGN_OR_RETURN(const size_t choice,
                          ReadChoice(text, {kPolicyNames.begin(), kPolicyNames.end()}));
  return static_cast<Policy>(choice);
}

absl::StatusOr<std::string> ReadTierName(const std::string& text) {
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-_.", c); };
  if (text.size() > kMaxNameLength || !std::ranges::all_of(text, plain)) {
    return InvalidArgument("'", text, "' cannot label metrics; use at most ", kMaxNameLength,
                           " letters, digits, '-', '_' and '.'");
  }
  if (text == "memory") return InvalidArgument("'memory' is the pool's name; choose another");
  return text;
}

absl::StatusOr<size_t> ReadChoice(const std::string& text,
                                  const std::vector<std::string>& choices) {
  const auto found = std::ranges::find(choices, absl::AsciiStrToLower(text));
  if (found == choices.end()) {
    return InvalidArgument("'", text,
                           "' is not available; this version has: ", absl::StrJoin(choices, ", "));
  }
  return found - choices.begin();
}

std::string ExactSize(uint64_t size_bytes) {
  std::string shortest = absl::StrCat(size_bytes);
  for (const char* unit : {"KiB", "MiB", "GiB", "TiB", "KB", "MB", "GB", "TB"}) {
    const uint64_t unit_bytes = *ParseSize(absl::StrCat(1, unit));
    const std::string text = absl::StrCat(size_bytes / unit_bytes, unit);
    if (size_bytes % unit_bytes == 0 && text.size() <= shortest.size()) shortest = text;
  }
  return shortest;
}

}  // namespace kvloft
