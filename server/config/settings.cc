#include "server/config/settings.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace kvloft {

std::vector<ListKey> ListKeys() {
  return {
      {.name = "tiers",
       .item = "tier",
       .meaning = "A tier behind the pool; may repeat, and tiers are asked in order",
       .flag_example = "type=disk,path=/mnt/nvme0/kvloft,size=1.5TB",
       .yaml_example = "{type: disk, path: /mnt/kvloft}"},
      {.name = "tenants",
       .item = "tenant",
       .meaning = "A tenant, and who it is; may repeat. With any, other callers are refused",
       .flag_example = "name=search,user=1001,token-file=/etc/kvloft/search.tokens",
       .yaml_example = "{name: search, user: 1001}"},
  };
}

absl::StatusOr<ItemSettings> ParseItemText(const ListKey& list, absl::string_view text,
                                           const std::string& where) {
  ItemSettings item{.where = where};
  for (const absl::string_view part : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const size_t equals = part.find('=');
    if (equals == absl::string_view::npos) {
      return InvalidArgument("'", part, "' in '", text, "' is not KEY=VALUE; write a ", list.item,
                             " like ", list.flag_example);
    }
    const std::string key(absl::StripAsciiWhitespace(part.substr(0, equals)));
    const std::string value(absl::StripAsciiWhitespace(part.substr(equals + 1)));
    const auto earlier = std::ranges::find(item.settings, key, &Setting::key);
    if (earlier != item.settings.end()) {
      earlier->values.push_back(value);
    } else {
      item.settings.push_back({.key = key, .values = {value}, .where = where, .from_text = true});
    }
  }
  return item;
}

std::string CanonicalKey(absl::string_view key) {
  std::string canonical = absl::AsciiStrToLower(absl::StripAsciiWhitespace(key));
  std::ranges::replace(canonical, '_', '-');
  for (const ListKey& list : ListKeys()) {
    if (canonical == list.item) return list.name;
  }
  if (canonical == "paths") return "path";
  return canonical;
}

absl::Status At(const std::string& where, const absl::Status& status) {
  return where.empty() ? status : WithContext(where, status);
}

}  // namespace kvloft
