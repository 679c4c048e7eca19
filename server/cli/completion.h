// Scripts that make a shell complete the command line. They are written from what the parser knows,
// so they cannot fall behind it.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

inline constexpr char kShells[] = "bash|zsh|fish";

struct CommandOutline {
  struct Flag {
    std::string name;  // Without its dashes.
    // As the help shows it, such as FILE or adaptive|lru|arc. Empty for a switch.
    std::string value;
    std::string meaning;
  };

  std::string name;
  std::string summary;
  std::vector<Flag> flags;
  // What may stand without a flag, written like a flag's value.
  std::string operand;
};

// InvalidArgument unless `shell` is one of kShells.
absl::StatusOr<std::string> CompletionScript(absl::string_view shell,
                                             const std::vector<CommandOutline>& commands);

}  // namespace kvloft
