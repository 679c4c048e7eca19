// Bounds on a YAML file. An alias repeats all that its anchor stands for, so a small file can mean
// a huge one. The text is therefore measured before any of it is loaded.
#pragma once

#include <string>

#include "absl/status/status.h"

namespace kvloft {

// InvalidArgument, with the limit, if the text has too many documents, nests too deep, or is too
// large once its aliases are written out. It leaves every mistake of syntax to the loader.
absl::Status CheckYamlLimits(const std::string& text, const std::string& file_name);

}  // namespace kvloft
