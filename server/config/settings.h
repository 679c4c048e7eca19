// Settings as they were written, in a file or as flags, before any validation.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace kvloft {

struct Setting {
  std::string key;
  std::vector<std::string> values;
  // Where it was written, such as "kvloft.yaml line 3". It is empty for a flag.
  std::string where;
  // Whether it had keys or nested lists under it, which `values` cannot represent.
  bool nested = false;
  // Whether it came from KEY=VALUE text, where a key is repeated for each of its values.
  bool from_text = false;
};

// A key whose value is a list of items with keys of their own, such as `tiers`.
struct ListKey {
  std::string name;
  std::string item;  // The name of one item, which is also its flag.
  std::string meaning;
  std::string flag_example;
  std::string yaml_example;
};
std::vector<ListKey> ListKeys();

struct ItemSettings {
  std::vector<Setting> settings;
  std::string where;
};

struct Settings {
  std::vector<Setting> settings;
  // It is keyed by the list's name. A list that the source does not mention is absent.
  std::map<std::string, std::vector<ItemSettings>> lists;
};

// Splits "type=disk,path=/a,path=/b".
absl::StatusOr<ItemSettings> ParseItemText(const ListKey& list, absl::string_view text,
                                           const std::string& where);

// `file_name` is used only in error messages.
absl::StatusOr<Settings> ParseYamlSettings(const std::string& text, const std::string& file_name);
absl::StatusOr<Settings> ReadYamlSettings(const std::string& path);

// Returns the schema's spelling of a key: in lower case, with hyphens, and with "tiers" for "tier"
// and "path" for "paths".
std::string CanonicalKey(absl::string_view key);

// Returns the same error with `where` in front of its message, unless `where` is empty.
absl::Status At(const std::string& where, const absl::Status& status);

}  // namespace kvloft
