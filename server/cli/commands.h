// The subcommands of `kvloft`. main.cc parses their arguments and runs one on the main thread. A
// subcommand returns InvalidArgument for bad usage or configuration, which has its own exit status.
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
  // The values of list flags such as --tier, keyed by the name of their list.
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
// Returns DataLoss if it finds damage.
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

// Prints the error, if any, and returns the exit status: 0 for success, 1 for a failure, and 2 for
// bad usage or configuration. Failing to flush std::cout also counts as a failure.
int ExitStatus(absl::Status status);

}  // namespace kvloft
