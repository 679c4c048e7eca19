#include "server/tiers/s3/profiles.h"

#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace kvloft {
namespace {

absl::string_view SectionName(absl::string_view line) {
  absl::string_view name = absl::StripAsciiWhitespace(line.substr(1, line.find(']') - 1));
  absl::ConsumePrefix(&name, "profile ");
  return absl::StripLeadingAsciiWhitespace(name);
}

}  // namespace

std::optional<Fields> ParseProfile(absl::string_view text, absl::string_view name) {
  constexpr size_t kNone = absl::string_view::npos;
  std::optional<Fields> profile;
  bool inside = false;
  size_t setting_indent = kNone;
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  for (const absl::string_view raw : absl::StrSplit(text, '\n')) {
    const absl::string_view line = absl::StripAsciiWhitespace(raw);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    if (line[0] == '[') {
      inside = SectionName(line) == name;
      if (inside && !profile) profile.emplace();
      setting_indent = kNone;
      continue;
    }
    // A line that is indented further belongs to the setting above it.
    const size_t indent = line.data() - raw.data();
    const size_t equals = line.find('=');
    if (!inside || indent > setting_indent || equals == kNone) continue;
    setting_indent = indent;
    (*profile)[absl::AsciiStrToLower(absl::StripAsciiWhitespace(line.substr(0, equals)))] =
        std::string(absl::StripAsciiWhitespace(line.substr(equals + 1)));
  }
  return profile;
}

}  // namespace kvloft
