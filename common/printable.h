// Text from a client or a file, made safe for a terminal.
#pragma once

#include <algorithm>
#include <string>

#include "absl/strings/ascii.h"

namespace kvloft {

inline std::string Printable(std::string text) {
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return text;
}

}  // namespace kvloft
