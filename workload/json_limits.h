// Bounds on JSON that comes from outside. A parsed value takes up to a hundred times the memory of
// its text, and copying one recurses, so the text is checked before it is parsed.
#pragma once

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace kvloft {

// InvalidArgument, with the limit, if the text nests too deep or has too many or too long values.
// It allows comments, and leaves every mistake of syntax to the parser.
absl::Status CheckJsonLimits(absl::string_view text);

}  // namespace kvloft
