// Lengths of time as people write them.
#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"

namespace kvloft {

// Reads "500ms", "30s", "1h30m" or "7d". A bare number is seconds. It must be above zero.
absl::StatusOr<absl::Duration> ParseDuration(absl::string_view text,
                                             absl::Duration longest = absl::InfiniteDuration());

}  // namespace kvloft
