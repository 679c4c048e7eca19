#include "server/config/rules.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "server/config/suggestion.h"

namespace kvloft {
namespace {

constexpr size_t kMaxValues = 64;

absl::Status UnknownKey(const std::string& written, const std::vector<KeyHelp>& keys,
                        const SettingsOwner& owner) {
  const std::string key = CanonicalKey(written);
  const std::string start = absl::StrCat("unknown key '", written, "'; ");
  if (absl::StrContains(key, ':')) return InvalidArgument(start, "put a space after the colon");
  if (owner.where_it_belongs != nullptr) {
    const std::string advice = owner.where_it_belongs(key);
    if (!advice.empty()) return InvalidArgument(start, advice);
  }
  std::vector<std::string> names(keys.size());
  std::ranges::transform(keys, names.begin(), &KeyHelp::name);
  if (owner.label.empty()) {
    for (const ListKey& list : ListKeys()) names.push_back(list.name);
  }
  return InvalidArgument(start, Suggest(key, names));
}

// Returns whether the value survives a round trip through YAML, as it must when `serve --check`
// prints the settings.
bool IsText(const std::string& value) {
  YAML::Emitter quoted;
  quoted << YAML::DoubleQuoted << value;
  return YAML::Load(quoted.c_str()).Scalar() == value;
}

absl::Status CheckShape(const KeyHelp& key, const Setting& setting) {
  const std::vector<std::string>& values = setting.values;
  if (setting.nested) {
    return InvalidArgument("it takes ", key.value,
                           ", and has keys or lists under it; check the indentation");
  }
  if (values.empty() || std::ranges::count(values, "") > 0) {
    return InvalidArgument("the value is missing; write ", key.value, ", or remove the key");
  }
  if (values.size() > (key.repeats ? kMaxValues : 1)) {
    return InvalidArgument(values.size(), " values are given; keep ",
                           key.repeats ? absl::StrCat("at most ", kMaxValues) : "one");
  }
  if (!std::ranges::all_of(values, IsText)) {
    return InvalidArgument("the value is not UTF-8 text; type it again, and save a file as UTF-8");
  }
  return absl::OkStatus();
}

}  // namespace

bool HasKey(const std::vector<KeyHelp>& keys, const std::string& name) {
  return std::ranges::count(keys, name, &KeyHelp::name) > 0;
}

absl::Status ApplyKeys(const std::vector<KeyHelp>& keys, const std::vector<Setting>& settings,
                       const SettingsOwner& owner,
                       absl::FunctionRef<absl::Status(size_t, const std::string&, size_t)> apply) {
  std::map<std::string, std::string> first_seen;
  for (Setting setting : settings) {
    // YAML strips the space around a value, so do the same for flags.
    for (std::string& value : setting.values) absl::StripAsciiWhitespace(&value);
    const auto located = [&](const absl::Status& status) {
      return At(setting.where, At(owner.label, status));
    };
    const std::string name = CanonicalKey(setting.key);
    const auto key =
        std::ranges::find(keys, name, [](const KeyHelp& each) { return CanonicalKey(each.name); });
    if (key == keys.end()) return located(UnknownKey(setting.key, keys, owner));
    const auto [first, is_new] = first_seen.emplace(name, setting.where);
    if (!is_new || (setting.from_text && !key->repeats && setting.values.size() > 1)) {
      const std::string other = first->second == setting.where ? "" : ", first in " + first->second;
      return located(InvalidArgument(name, " is given twice", other, "; ",
                                     key->repeats ? "write one list" : "remove one"));
    }
    absl::Status status = CheckShape(*key, setting);
    for (size_t i = 0; i < setting.values.size() && status.ok(); ++i) {
      status = apply(key - keys.begin(), setting.values[i], i);
    }
    const bool is_flag = setting.where.empty() && owner.label.empty();
    KVLOFT_RETURN_IF_ERROR(located(WithContext(is_flag ? "--" + key->name : name, status)));
  }
  return absl::OkStatus();
}

}  // namespace kvloft
