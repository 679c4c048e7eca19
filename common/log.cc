#include "common/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <memory>

namespace kvloft {

void WriteLog(LogLevel level, absl::string_view message) {
  // Never destroyed, because threads may log while the process exits.
  static spdlog::logger* const logger = [] {
    auto* created = new spdlog::logger("kvloft", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    created->set_pattern("%Y-%m-%dT%H:%M:%S.%e%z %l: %v");
    return created;
  }();
  const auto severity = level == LogLevel::kInfo      ? spdlog::level::info
                        : level == LogLevel::kWarning ? spdlog::level::warn
                                                      : spdlog::level::err;
  logger->log(severity, spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace kvloft
