// What a seed tells of itself.
#pragma once

#include <cstdlib>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace kvloft::simulation {

inline bool tracing = false;

void WriteTrace(absl::string_view line);

template <typename... Parts>
void Trace(const Parts&... parts) {
  if (tracing) WriteTrace(absl::StrCat(parts...));
}

// Ends the seed's process as a failure.
template <typename... Parts>
[[noreturn]] void Violation(const Parts&... parts) {
  WriteTrace(absl::StrCat("violation: ", parts...));
  _Exit(1);
}

template <typename T>
T Must(absl::StatusOr<T> result) {
  if (!result.ok()) Violation("a call failed without cause: ", result.status().ToString());
  return *std::move(result);
}

}  // namespace kvloft::simulation
