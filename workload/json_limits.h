// Limits on untrusted JSON. A parsed value takes up to a hundred times the memory of its text, and
// copying one recurses, so the text is checked before it is parsed.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace kvloft {

// Returns InvalidArgument, naming the limit, if the text nests too deeply or has too many or too
// long values. It allows comments, and leaves syntax errors to the parser.
absl::Status CheckJsonLimits(absl::string_view text);

}  // namespace kvloft
