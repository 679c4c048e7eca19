// Generates shell completion scripts. They are derived from the argument parser, so they cannot
// fall out of date.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

inline constexpr char kShells[] = "bash|zsh|fish";

struct CommandOutline {
  struct Flag {
    std::string name;  // The name has no leading dashes.
    // The value as the help shows it, such as FILE or adaptive|lru|arc. It is empty for a switch.
    std::string value;
    std::string meaning;
  };

  std::string name;
  std::string summary;
  std::vector<Flag> flags;
  // The positional argument, if any, written like a flag's value.
  std::string operand;
};

// Returns InvalidArgument unless `shell` is one of kShells.
absl::StatusOr<std::string> CompletionScript(absl::string_view shell,
                                             const std::vector<CommandOutline>& commands);

}  // namespace kvloft
