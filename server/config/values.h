// Parsers for the kinds of value that settings have. An error quotes the value and gives the fix.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/address.h"
#include "server/policy/policy.h"

namespace kvloft {

// Parses a size that holds at least one chunk.
absl::StatusOr<uint64_t> ReadCapacity(const std::string& text);
// Returns an absolute path. A leading "~" means the home folder.
absl::StatusOr<std::string> ReadFolder(const std::string& text);
absl::StatusOr<Address> ReadListenAddress(const std::string& text);
// Returns nothing for "off".
absl::StatusOr<std::optional<std::string>> ReadMetricsAddress(const std::string& text);
absl::StatusOr<int> ReadThreads(const std::string& text);
// Parses a positive whole number.
absl::StatusOr<int> ReadCount(const std::string& text);
// Parses a positive, finite duration: "250ms", "5m", "7d", or "30" for seconds.
absl::StatusOr<absl::Duration> ReadDuration(const std::string& text);
absl::StatusOr<bool> ReadSwitch(const std::string& text);
absl::StatusOr<Policy> ReadPolicy(const std::string& text);
absl::StatusOr<std::string> ReadTierName(const std::string& text);
// Returns the index of `text` in `choices`, ignoring case.
absl::StatusOr<size_t> ReadChoice(const std::string& text, const std::vector<std::string>& choices);

// Returns the shortest spelling of the size that is still exact.
std::string ExactSize(uint64_t size_bytes);

}  // namespace kvloft
