// Reads AWS's shared files, ~/.aws/credentials and ~/.aws/config.
#pragma once

#include <optional>

#include "absl/strings/string_view.h"
#include "server/tiers/s3/sigv4.h"

namespace kvloft {

// The settings under [NAME] or [profile NAME], by their names in lower case. Nothing without such a
// section. Lines that it cannot read are skipped, so no error ever quotes one.
std::optional<Fields> ParseProfile(absl::string_view text, absl::string_view name);

}  // namespace kvloft
