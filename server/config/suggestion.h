// What to tell somebody who wrote a word that we do not know.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace kvloft {

// Whether `word` may be a slip for `name`.
bool IsNear(absl::string_view word, absl::string_view name);

// "did you mean 'memory'?" if one of `known` is near to `word`, or else "use one of: a, b".
std::string Suggest(absl::string_view word, const std::vector<std::string>& known);

}  // namespace kvloft
