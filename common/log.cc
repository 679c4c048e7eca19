#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "common/log_format.h"

namespace kvloft {
namespace {

std::atomic<LogFormat> current_format = LogFormat::kText;

// Never destroyed, because threads may log while the process exits.
spdlog::logger* NewLogger(const char* pattern) {
  auto* logger = new spdlog::logger("kvloft", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern(pattern);
  return logger;
}

// A message may quote a path or a client, and so hold any bytes.
std::string JsonString(absl::string_view text) {
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace

void SetLogFormat(LogFormat format) { current_format = format; }
LogFormat CurrentLogFormat() { return current_format; }

void WriteLog(LogLevel level, absl::string_view message) {
  static spdlog::logger* const text = NewLogger("%Y-%m-%dT%H:%M:%S.%e%z %l: %v");
  static spdlog::logger* const json =
      NewLogger(R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","message":%v})");
  const auto severity = level == LogLevel::kInfo      ? spdlog::level::info
                        : level == LogLevel::kWarning ? spdlog::level::warn
                                                      : spdlog::level::err;
  if (current_format == LogFormat::kJson) {
    json->log(severity, spdlog::string_view_t(JsonString(message)));
  } else {
    text->log(severity, spdlog::string_view_t(message.data(), message.size()));
  }
}

}  // namespace kvloft
