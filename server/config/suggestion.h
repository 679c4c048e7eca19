// Spelling suggestions for unknown keys, flags and subcommands, by Levenshtein distance.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace kvloft {

// Returns whether `word` may be a typo for `name`.
bool IsNear(absl::string_view word, absl::string_view name);

// Returns "did you mean 'memory'?" if one of `known` is near `word`, and otherwise "use one of: a,
// b".
std::string Suggest(absl::string_view word, const std::vector<std::string>& known);

}  // namespace kvloft
