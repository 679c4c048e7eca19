// Early returns for absl::Status, and statuses made from errno.
#pragma once

#include <cerrno>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

#define KVLOFT_RETURN_IF_ERROR(expression)                                \
  do {                                                                    \
    if (absl::Status kvloft_status = (expression); !kvloft_status.ok()) { \
      return kvloft_status;                                               \
    }                                                                     \
  } while (false)

#define KVLOFT_JOIN_EXPANDED(a, b) a##b
#define KVLOFT_JOIN(a, b) KVLOFT_JOIN_EXPANDED(a, b)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define KVLOFT_ASSIGN_OR_RETURN(target, expression)         \
  auto KVLOFT_JOIN(kvloft_result, __LINE__) = (expression); \
  if (!KVLOFT_JOIN(kvloft_result, __LINE__).ok()) {         \
    return KVLOFT_JOIN(kvloft_result, __LINE__).status();   \
  }                                                         \
  target = *std::move(KVLOFT_JOIN(kvloft_result, __LINE__))
// NOLINTEND(bugprone-macro-parentheses)

namespace kvloft {

// "<what>: <the text of errno>". Call it straight after the call that failed.
template <typename... Parts>
absl::Status ErrnoError(const Parts&... what) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat(what...));
}

template <typename... Parts>
absl::Status InvalidArgument(const Parts&... message) {
  return absl::InvalidArgumentError(absl::StrCat(message...));
}

// The same code, with "<context>: " before the message.
inline absl::Status WithContext(absl::string_view context, const absl::Status& status) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(context, ": ", status.message())};
}

}  // namespace kvloft
