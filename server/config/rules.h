// Applies written settings to a target struct by a table of rules. An error names where the setting
// was written, its key and the fix.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/status.h"
#include "server/config/config.h"
#include "server/config/settings.h"

namespace kvloft {

template <typename Target>
struct Rule {
  KeyHelp key;
  // It is called once for each of the key's values, with the value's index.
  std::function<absl::Status(const std::string& value, size_t index, Target& target)> apply;
};

// Describes what the settings belong to, for error messages.
struct SettingsOwner {
  // A label such as "tier 2 (disk)". It is empty for the daemon itself.
  std::string label;
  // Returns advice for an unknown key that would be valid elsewhere, and "" otherwise. It may be
  // null.
  std::string (*where_it_belongs)(const std::string& key) = nullptr;
};

template <typename Value, typename Field>
absl::Status Assign(absl::StatusOr<Value> value, Field& field) {
  KVLOFT_ASSIGN_OR_RETURN(field, std::move(value));
  return absl::OkStatus();
}

template <typename Target>
std::vector<KeyHelp> KeysOf(const std::vector<Rule<Target>>& rules) {
  std::vector<KeyHelp> keys(rules.size());
  std::ranges::transform(rules, keys.begin(), &Rule<Target>::key);
  return keys;
}

bool HasKey(const std::vector<KeyHelp>& keys, const std::string& name);

// Calls `apply` with the index of a key, one of its values, and the index of that value.
absl::Status ApplyKeys(const std::vector<KeyHelp>& keys, const std::vector<Setting>& settings,
                       const SettingsOwner& owner,
                       absl::FunctionRef<absl::Status(size_t, const std::string&, size_t)> apply);

template <typename Target>
absl::Status ApplyRules(const std::vector<Rule<Target>>& rules,
                        const std::vector<Setting>& settings, const SettingsOwner& owner,
                        Target& target) {
  return ApplyKeys(KeysOf(rules), settings, owner,
                   [&](size_t key, const std::string& value, size_t index) {
                     return rules[key].apply(value, index, target);
                   });
}

}  // namespace kvloft
