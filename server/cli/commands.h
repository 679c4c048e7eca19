// The subcommands, apart from how their arguments are parsed.
// InvalidArgument means bad usage or configuration, which has an exit status of its own.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/config/config.h"

namespace kvloft {

// The daemon's settings, as a command line gives them.
struct ConfigArguments {
  std::optional<std::string> config_path;
  std::vector<Setting> settings;
  // The values of --tier and its like, by the name of their list.
  std::map<std::string, std::vector<std::string>> lists;
};
// Combines the command line's settings with those of its --config file.
absl::StatusOr<Config> ReadConfig(const ConfigArguments& arguments);

struct ServeArguments {
  ConfigArguments config;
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

struct FsckArguments {
  ConfigArguments config;
  std::vector<std::string> folders;
  bool json = false;
};
// DataLoss if something is damaged.
absl::Status RunFsck(const FsckArguments& arguments);

struct PlanArguments {
  std::vector<Setting> settings;
  bool json = false;
};
std::vector<KeyHelp> PlanKeys();
absl::Status RunPlan(const PlanArguments& arguments);

struct DoctorArguments {
  std::string address;
  absl::Duration timeout = absl::Seconds(10);
  ConfigArguments config;
  bool json = false;
  bool gpu = false;
  std::string size = "256MiB";
};
absl::Status RunDoctor(const DoctorArguments& arguments);

struct PurgeArguments {
  std::string address;
  absl::Duration timeout = absl::Minutes(2);
  std::optional<std::string> name;
  std::optional<std::string> tenant;
  bool all = false;
};
absl::Status RunPurge(const PurgeArguments& arguments);

struct RetireArguments {
  std::string address;
  absl::Duration timeout = absl::Seconds(30);
  std::string location;
};
absl::Status RunRetire(const RetireArguments& arguments);

// Prints an error, and returns 0, 1 for a failure, or 2 for bad usage or configuration. It is a
// failure too if what was printed to std::cout could not be written.
int ExitStatus(absl::Status status);

}  // namespace kvloft
