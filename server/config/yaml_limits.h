// Limits on a YAML file. An alias repeats everything that its anchor stands for, so a small file
// can expand to a huge one (the "billion laughs" attack). The text is therefore measured before any
// of it is loaded.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace kvloft {

// Returns InvalidArgument, naming the limit, if the text has too many documents, nests too deeply,
// or is too large once its aliases are expanded. Syntax errors are left to the loader.
absl::Status CheckYamlLimits(const std::string& text, const std::string& file_name);

}  // namespace kvloft
