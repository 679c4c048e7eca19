// Reads the kinds of value that settings have. An error quotes the value and gives the fix.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/address.h"

namespace kvloft {

// A size that holds at least one chunk.
absl::StatusOr<uint64_t> ReadCapacity(const std::string& text);
// An absolute path. A leading "~" is the home folder.
absl::StatusOr<std::string> ReadFolder(const std::string& text);
absl::StatusOr<Address> ReadListenAddress(const std::string& text);
// Nothing for "off".
absl::StatusOr<std::optional<std::string>> ReadMetricsAddress(const std::string& text);
absl::StatusOr<int> ReadThreads(const std::string& text);
absl::StatusOr<std::string> ReadTierName(const std::string& text);
// Which of `choices` it is, in any case.
absl::StatusOr<size_t> ReadChoice(const std::string& text, const std::vector<std::string>& choices);

}  // namespace kvloft
