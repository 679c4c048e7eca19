// `kvloft fsck`: has each tier's type verify what it has stored.
#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "server/cli/commands.h"

namespace kvloft {

struct FsckArguments {
  ConfigArguments config;
  std::vector<std::string> folders;
  bool json = false;
};

// DataLoss if something is damaged.
absl::Status RunFsck(const FsckArguments& arguments);

}  // namespace kvloft
