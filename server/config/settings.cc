#include "server/config/settings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace kvloft {

absl::StatusOr<TierSettings> ParseTierText(absl::string_view text, const std::string& where) {
  TierSettings tier{.where = where};
  for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const size_t equals = part.find('=');
    if (equals == absl::string_view::npos) {
      return InvalidArgument("'", part, "' in '", text,
                             "' is not KEY=VALUE; write a tier like "
                             "type=disk,path=/mnt/nvme0/kvloft,size=1.5TB");
    }
    const std::string key(absl::StripAsciiWhitespace(part.substr(0, equals)));
    const std::string value(absl::StripAsciiWhitespace(part.substr(equals + 1)));
    const auto earlier = std::ranges::find(tier.settings, key, &Setting::key);
    if (CanonicalKey(key) == "path" && earlier != tier.settings.end()) {
      earlier->values.push_back(value);
    } else {
      tier.settings.push_back({.key = key, .values = {value}, .where = where});
    }
  }
  return tier;
}

std::string CanonicalKey(absl::string_view key) {
  std::string canonical = absl::AsciiStrToLower(absl::StripAsciiWhitespace(key));
  std::ranges::replace(canonical, '_', '-');
  if (canonical == "tier") return "tiers";
  if (canonical == "paths") return "path";
  return canonical;
}

absl::Status At(const std::string& where, const absl::Status& status) {
  return where.empty() ? status : WithContext(where, status);
}

}  // namespace kvloft
