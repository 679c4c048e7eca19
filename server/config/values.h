// Reads the kinds of value that settings have. An error quotes the value and gives the fix.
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

// A size that holds at least one chunk.
absl::StatusOr<uint64_t> ReadCapacity(const std::string& text);
// An absolute path. A leading "~" is the home folder.
absl::StatusOr<std::string> ReadFolder(const std::string& text);
absl::StatusOr<Address> ReadListenAddress(const std::string& text);
// Nothing for "off".
absl::StatusOr<std::optional<std::string>> ReadMetricsAddress(const std::string& text);
absl::StatusOr<int> ReadThreads(const std::string& text);
// A whole number from 1.
absl::StatusOr<int> ReadCount(const std::string& text);
// Positive and finite: "250ms", "5m", "7d", or "30" for seconds.
absl::StatusOr<absl::Duration> ReadDuration(const std::string& text);
absl::StatusOr<bool> ReadSwitch(const std::string& text);
absl::StatusOr<Policy> ReadPolicy(const std::string& text);
absl::StatusOr<std::string> ReadTierName(const std::string& text);
// Which of `choices` it is, in any case.
absl::StatusOr<size_t> ReadChoice(const std::string& text, const std::vector<std::string>& choices);

// The shortest spelling that loses nothing.
std::string ExactSize(uint64_t size_bytes);

}  // namespace kvloft
