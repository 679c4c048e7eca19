// Sizes as people and Kubernetes write them.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

inline constexpr uint64_t kKiB = uint64_t{1} << 10;
inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

// Reads "64GiB", "64Gi", "64 GB", "1.5tb", "64e9" or "68719476736", in any case. Units with an "i"
// are powers of 1024 and the others powers of 1000.
absl::StatusOr<uint64_t> ParseSize(absl::string_view text);

// Such as "62.5 MiB".
std::string FormatSize(uint64_t size_bytes);

}  // namespace kvloft
