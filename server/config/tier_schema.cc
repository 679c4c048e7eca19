#include "server/config/tier_schema.h"

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <map>
#include <memory>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/hang_watch.h"
#include "common/status.h"
#include "server/config/rules.h"
#include "server/config/suggestion.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

constexpr size_t kMaxTiers = 16;

using TierRule = Rule<TierConfig>;

std::vector<std::string> TypeNames() {
  std::vector<std::string> names;
  for (const TierType& type : TierTypes()) names.push_back(type.name);
  return names;
}

template <typename Value, typename Format>
absl::StatusOr<std::string> Spelt(const absl::StatusOr<Value>& value, Format format) {
  if (!value.ok()) return value.status();
  return std::string(format(*value));
}

// Parses the value of a key that belongs to one type of tier, and returns it in the canonical
// spelling that TierConfig reads.
absl::StatusOr<std::string> ReadOwnValue(const TierKey& key, const std::string& text) {
  switch (key.kind) {
    case TierKey::Kind::kText:
      break;
    case TierKey::Kind::kFolder:
      return ReadFolder(text);
    case TierKey::Kind::kDuration:
      return Spelt(ReadDuration(text), absl::FormatDuration);
    case TierKey::Kind::kCount:
      return Spelt(ReadCount(text), [](int count) { return absl::StrCat(count); });
    case TierKey::Kind::kChoice: {
      const std::vector<std::string> choices = absl::StrSplit(key.value, '|');
      return Spelt(ReadChoice(text, choices), [&](size_t choice) { return choices[choice]; });
    }
  }
  return text;
}

TierRule TypeRule(const std::string& value_help) {
  return {{"type", value_help, "The kind of tier"},
          [](const std::string& value, size_t, TierConfig& tier) -> absl::Status {
            KVLOFT_ASSIGN_OR_RETURN(const size_t choice, ReadChoice(value, TypeNames()));
            tier.type = &TierTypes()[choice];
            return absl::OkStatus();
          }};
}

std::vector<TierRule> WritingRules(const TierType& type) {
  return {
      {{"size", "SIZE", type.size_meaning},
       [](const std::string& value, size_t, TierConfig& tier) {
         return Assign(ReadCapacity(value), tier.size_bytes);
       }},
      {{"admit", "auto|all", "auto leaves out what is not worth its write (default: auto)"},
       [](const std::string& value, size_t, TierConfig& tier) -> absl::Status {
         KVLOFT_ASSIGN_OR_RETURN(const size_t choice, ReadChoice(value, {"auto", "all"}));
         tier.admit_all = choice == 1;
         return absl::OkStatus();
       }},
      {{"write-budget", "SIZE", "The most that it is sent in a day (default: no limit)"},
       [](const std::string& value, size_t, TierConfig& tier) {
         return Assign(ReadCapacity(value), tier.write_budget_bytes);
       }},
      {{"read-only", "true|false", "Serve what it holds, and write nothing (default: false)"},
       [](const std::string& value, size_t, TierConfig& tier) {
         return Assign(ReadSwitch(value), tier.read_only);
       }},
  };
}

std::vector<TierRule> RulesOf(const TierType& type) {
  std::vector<TierRule> rules = {TypeRule(type.name)};
  for (const TierKey& key : type.keys) {
    rules.push_back({{key.name, key.value, key.meaning, key.repeats},
                     [&key](const std::string& value, size_t, TierConfig& tier) {
                       return Assign(ReadOwnValue(key, value),
                                     tier.values[key.name].emplace_back());
                     }});
  }
  if (type.traits.stores_chunks) std::ranges::move(WritingRules(type), std::back_inserter(rules));
  rules.push_back({{"timeout", "DURATION",
                    absl::StrCat("How long it may leave a call unanswered (default: ",
                                 absl::FormatDuration(type.timeout), ")")},
                   [](const std::string& value, size_t, TierConfig& tier) {
                     return Assign(ReadDuration(value), tier.timeout);
                   }});
  rules.push_back({{"name", "NAME", "In status and metrics (default: its type, numbered if taken)"},
                   [](const std::string& value, size_t, TierConfig& tier) {
                     return Assign(ReadTierName(value), tier.name);
                   }});
  return rules;
}

std::string WhereTierKeyBelongs(const std::string& key) {
  for (const TierType& type : TierTypes()) {
    if (HasKey(TierKeys(type), key)) {
      return absl::StrCat("it is a setting of type=", type.name, ", so remove it here");
    }
  }
  return HasKey(DaemonKeys(), key) ? "it is a setting of the daemon, so move it out of the tier, "
                                     "whose own size is 'size'"
                                   : "";
}

// The type is read first, because it decides which other keys are valid.
absl::StatusOr<const TierType*> ReadType(const ItemSettings& written, size_t index) {
  const std::string label = absl::StrCat("tier ", index + 1);
  std::vector<Setting> about_type;
  // If there is no `type`, look for a misspelling of it, so that the error can suggest the right
  // key.
  for (const bool exact : {true, false}) {
    if (!about_type.empty()) break;
    std::ranges::copy_if(
        written.settings, std::back_inserter(about_type), [exact](const Setting& setting) {
          const std::string key = CanonicalKey(setting.key);
          return exact ? key == "type" : key.starts_with("type") || IsNear(key, "type");
        });
  }
  TierConfig tier;
  KVLOFT_RETURN_IF_ERROR(ApplyRules<TierConfig>({TypeRule(absl::StrJoin(TypeNames(), "|"))},
                                                about_type, {.label = label}, tier));
  if (tier.type != nullptr) return tier.type;
  return At(written.where, InvalidArgument(label, ": type is missing; this version has: ",
                                           absl::StrJoin(TypeNames(), ", ")));
}

// The tier's name is left empty unless the settings give one.
absl::StatusOr<TierConfig> ReadTier(const ItemSettings& written, size_t index, Policy policy) {
  KVLOFT_ASSIGN_OR_RETURN(const TierType* const type, ReadType(written, index));
  TierConfig tier{.type = type,
                  .read_only = !type->traits.stores_chunks,
                  .timeout = type->timeout,
                  .policy = policy};
  const std::string label = TierLabel(index, *type);
  KVLOFT_RETURN_IF_ERROR(ApplyRules(RulesOf(*type), written.settings,
                                    {.label = label, .where_it_belongs = WhereTierKeyBelongs},
                                    tier));
  for (const TierKey& key : type->keys) {
    if (key.if_missing.empty() || tier.values.contains(key.name)) continue;
    return At(written.where,
              InvalidArgument(label, ": ", key.name, " is missing; ", key.if_missing));
  }
  if (type->validate != nullptr) {
    KVLOFT_RETURN_IF_ERROR(At(written.where, WithContext(label, type->validate(tier))));
  }
  return tier;
}

bool IsTaken(const std::vector<TierConfig>& tiers, const std::string& name) {
  return std::ranges::count(tiers, name, &TierConfig::name) > 0;
}

// Gives each unnamed tier the name of its type: "disk", "disk2", and so on.
void NameTheUnnamed(std::vector<TierConfig>& tiers) {
  for (TierConfig& tier : tiers) {
    for (size_t number = 1; tier.name.empty(); ++number) {
      const std::string name = tier.type->name + (number == 1 ? "" : absl::StrCat(number));
      if (!IsTaken(tiers, name)) tier.name = name;
    }
  }
}

// Returns a canonical path, so that two spellings of one folder compare equal. The folder need not
// exist, and its mount may hang.
std::string FolderIdentity(const std::string& path) {
  const auto resolved = std::make_shared<std::filesystem::path>();
  const auto resolve = [path, resolved] {
    std::error_code ignored;
    *resolved = std::filesystem::weakly_canonical(path, ignored);
  };
  const bool known = RunUnlessItHangs(resolve, absl::Milliseconds(500)) && !resolved->empty();
  return ((known ? *resolved : std::filesystem::path(path)) / "").lexically_normal().string();
}

// Checks that no folder is used twice. `owners` maps each folder seen so far to its owner's label.
absl::Status ClaimFolders(const TierConfig& tier, const std::string& label,
                          std::map<std::string, std::string>& owners) {
  for (const TierKey& key : tier.type->keys) {
    if (key.kind != TierKey::Kind::kFolder) continue;
    for (const std::string& path : tier.Texts(key.name)) {
      const auto [owner, is_new] = owners.emplace(FolderIdentity(path), label);
      if (is_new) continue;
      return InvalidArgument(label, ": ", key.name, ": ", path, " is already the folder of ",
                             owner->second, "; give each a folder of its own");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<KeyHelp> TierKeys(const TierType& type) { return KeysOf(RulesOf(type)); }

std::string TierLabel(size_t index, const TierType& type) {
  return absl::StrCat("tier ", index + 1, " (", type.name, ")");
}

absl::StatusOr<std::vector<TierConfig>> ReadTiers(const std::vector<ItemSettings>& written,
                                                  const Config& daemon) {
  std::vector<TierConfig> tiers;
  std::map<std::string, std::string> folder_owners = {
      {FolderIdentity(daemon.memory_path), "the memory pool (memory-path)"}};
  for (size_t i = 0; i < written.size(); ++i) {
    if (i == kMaxTiers) {
      return At(written[i].where, InvalidArgument("there are more than ", kMaxTiers,
                                                  " tiers; give one tier several paths"));
    }
    KVLOFT_ASSIGN_OR_RETURN(TierConfig tier, ReadTier(written[i], i, daemon.policy));
    const std::string label = TierLabel(i, *tier.type);
    if (!tier.name.empty() && IsTaken(tiers, tier.name)) {
      return At(written[i].where, InvalidArgument(label, ": name: an earlier tier is also called '",
                                                  tier.name, "'; choose another"));
    }
    KVLOFT_RETURN_IF_ERROR(At(written[i].where, ClaimFolders(tier, label, folder_owners)));
    tiers.push_back(std::move(tier));
  }
  NameTheUnnamed(tiers);
  return tiers;
}

std::vector<Setting> SettingsOf(const TierConfig& tier) {
  std::vector<Setting> settings;
  const auto add = [&settings](const std::string& key, const std::string& value) {
    settings.push_back({.key = key, .values = {value}});
  };
  add("type", tier.type->name);
  add("name", tier.name);
  for (const TierKey& key : tier.type->keys) {
    if (tier.values.contains(key.name)) settings.push_back({key.name, tier.Texts(key.name)});
  }
  if (tier.type->traits.stores_chunks) {
    if (tier.size_bytes) add("size", ExactSize(*tier.size_bytes));
    add("admit", tier.admit_all ? "all" : "auto");
    if (tier.write_budget_bytes) add("write-budget", ExactSize(*tier.write_budget_bytes));
    add("read-only", tier.read_only ? "true" : "false");
  }
  add("timeout", absl::FormatDuration(tier.timeout));
  return settings;
}

}  // namespace kvloft
