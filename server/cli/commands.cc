// What the subcommands share: reading the configuration, and reporting the outcome.

#include "server/cli/commands.h"

#include <iostream>

#include "common/log.h"
#include "common/log_format.h"
#include "common/status.h"

namespace kvloft {

absl::StatusOr<Config> ReadConfig(const ConfigArguments& arguments) {
  Settings file;
  if (arguments.config_path) {
    KVLOFT_ASSIGN_OR_RETURN(file, ReadYamlSettings(*arguments.config_path));
  }
  Settings flags{.settings = arguments.settings};
  for (const ListKey& list : ListKeys()) {
    const auto texts = arguments.lists.find(list.name);
    if (texts == arguments.lists.end()) continue;
    for (const std::string& text : texts->second) {
      absl::StatusOr<ItemSettings> item = ParseItemText(list, text, "");
      if (!item.ok()) return WithContext("--" + list.item, item.status());
      flags.lists[list.name].push_back(*std::move(item));
    }
  }
  return MakeConfig(file, flags);
}

int ExitStatus(absl::Status status) {
  if (!std::cout.flush()) status.Update(absl::UnavailableError("cannot write to standard output"));
  if (status.ok()) return 0;
  if (CurrentLogFormat() == LogFormat::kJson) {
    LogError(status.message());
  } else {
    std::cerr << "kvloft: " << status.message() << "\n";
  }
  return absl::IsInvalidArgument(status) ? 2 : 1;
}

}  // namespace kvloft
