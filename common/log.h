// The log, on standard error. Any thread may write to it.
#pragma once

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace kvloft {

enum class LogLevel { kInfo, kWarning, kError };

void WriteLog(LogLevel level, absl::string_view message);

template <typename... Parts>
void LogInfo(const Parts&... parts) {
  WriteLog(LogLevel::kInfo, absl::StrCat(parts...));
}

template <typename... Parts>
void LogWarning(const Parts&... parts) {
  WriteLog(LogLevel::kWarning, absl::StrCat(parts...));
}

template <typename... Parts>
void LogError(const Parts&... parts) {
  WriteLog(LogLevel::kError, absl::StrCat(parts...));
}

}  // namespace kvloft
