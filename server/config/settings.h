// Settings as they were written, in a file or as flags, before anybody has judged them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

struct Setting {
  std::string key;
  std::vector<std::string> values;
  // Such as "kvloft.yaml line 3". Empty for a flag.
  std::string where;
  // It had keys or lists of lists under it, which `values` cannot show.
  bool nested = false;
};

struct TierSettings {
  std::vector<Setting> settings;
  std::string where;
};

struct Settings {
  std::vector<Setting> settings;
  // Nothing if the source says nothing about tiers.
  std::optional<std::vector<TierSettings>> tiers;
};

// Splits "type=disk,path=/a,path=/b". The paths become one setting.
absl::StatusOr<TierSettings> ParseTierText(absl::string_view text, const std::string& where);

// `file_name` is for error messages.
absl::StatusOr<Settings> ParseYamlSettings(const std::string& text, const std::string& file_name);
absl::StatusOr<Settings> ReadYamlSettings(const std::string& path);

// The schema's spelling of a key: lower case, with hyphens, and "tiers" and "path" for "tier" and
// "paths".
std::string CanonicalKey(absl::string_view key);

// The same error, with `where` before the message unless that is empty.
absl::Status At(const std::string& where, const absl::Status& status);

}  // namespace kvloft
