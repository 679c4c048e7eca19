// What must hold of settings, whether they came as flags or as YAML.
#pragma once

#include "server/config/config.h"
#include "tests/fuzz/target.h"

namespace kvloft::fuzz {

inline bool Refused(const absl::Status& status) {
  Require(absl::IsInvalidArgument(status) && !status.message().empty(),
          "a refusal is InvalidArgument and says why", status.message());
  return false;
}

// Whether they are valid.
inline bool CheckSettings(const Settings& file, const Settings& flags) {
  const absl::StatusOr<Config> config = MakeConfig(file, flags);
  if (!config.ok()) return Refused(config.status());
  Require(!config->listen.empty() && config->threads > 0 && config->memory_path.starts_with('/'),
          "a valid configuration is complete");
  const std::string printed = FormatConfig(*config);
  const Settings reread = Required(ParseYamlSettings(printed, "printed"), "--check prints YAML");
  Require(
      FormatConfig(Required(MakeConfig(reread, {}), "--check prints valid settings")) == printed,
      "--check prints settings that mean the same", printed);
  return true;
}

}  // namespace kvloft::fuzz
