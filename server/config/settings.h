// Settings as they were written, in a file or as flags, before anybody has judged them.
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
  // Such as "kvloft.yaml line 3". Empty for a flag.
  std::string where;
  // It had keys or lists of lists under it, which `values` cannot show.
  bool nested = false;
  // It came from KEY=VALUE text, where a key is repeated for each of its values.
  bool from_text = false;
};

// A key whose value is a list of items with keys of their own, such as `tiers`.
struct ListKey {
  std::string name;
  std::string item;  // What one is called, which is also its flag.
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
  // By the list's name. It lacks those that the source says nothing about.
  std::map<std::string, std::vector<ItemSettings>> lists;
};

// Splits "type=disk,path=/a,path=/b".
absl::StatusOr<ItemSettings> ParseItemText(const ListKey& list, absl::string_view text,
                                           const std::string& where);

// `file_name` is for error messages.
absl::StatusOr<Settings> ParseYamlSettings(const std::string& text, const std::string& file_name);
absl::StatusOr<Settings> ReadYamlSettings(const std::string& path);

// The schema's spelling of a key: lower case, with hyphens, and "tiers" and "path" for "tier" and
// "paths".
std::string CanonicalKey(absl::string_view key);

// The same error, with `where` before the message unless that is empty.
absl::Status At(const std::string& where, const absl::Status& status);

}  // namespace kvloft
