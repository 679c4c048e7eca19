// How the lines of the log look, for the whole process. Any thread may call these.
#pragma once

#include <array>
#include <cstdint>

namespace kvloft {

enum class LogFormat : uint8_t { kText, kJson };
// In the order of LogFormat.
inline constexpr std::array kLogFormatNames = {"text", "json"};

void SetLogFormat(LogFormat format);
LogFormat CurrentLogFormat();

}  // namespace kvloft
