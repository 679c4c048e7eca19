// Joins a command line's settings with those of its --config file.
#include "common/status.h"
#include "server/cli/commands.h"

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

}  // namespace kvloft
