// The subcommands, apart from how their arguments are parsed.
// InvalidArgument means bad usage or configuration, which has an exit status of its own.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/config/settings.h"

namespace kvloft {

struct ServeArguments {
  std::optional<std::string> config_path;
  std::vector<Setting> settings;
  std::vector<std::string> tiers;
  bool check = false;
};
// Call it before the process has started a thread.
absl::Status RunServe(const ServeArguments& arguments);

struct StatusArguments {
  std::string address;
  absl::Duration timeout = absl::Seconds(5);
  bool json = false;
  bool watch = false;
};
absl::Status RunStatus(const StatusArguments& arguments);

struct DrainArguments {
  std::string address;
  absl::Duration timeout = absl::Minutes(10);
};
absl::Status RunDrain(const DrainArguments& arguments);

}  // namespace kvloft
