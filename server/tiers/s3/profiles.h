// Parses AWS's shared files, ~/.aws/credentials and ~/.aws/config. Any thread may call it.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "server/tiers/s3/sigv4.h"

namespace kvloft {

// Returns the settings under [NAME] or [profile NAME], keyed by their names in lower case, or
// nothing if there is no such section. Malformed lines are skipped, so no error can quote a secret.
std::optional<Fields> ParseProfile(absl::string_view text, absl::string_view name);

}  // namespace kvloft
