#include "server/config/schema.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "common/status.h"
#include "server/config/suggestion.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

constexpr size_t kMaxValues = 64;

template <typename Target>
struct Rule {
  KeyHelp key;
  // Called with each value in turn, and its index.
  absl::Status (*apply)(const std::string& value, size_t index, Target& target);
};

template <typename Value, typename Field>
absl::Status Assign(absl::StatusOr<Value> value, Field& field) {
  KVLOFT_ASSIGN_OR_RETURN(field, std::move(value));
  return absl::OkStatus();
}

// In the order of IoEngine.
std::vector<std::string> IoEngineNames() { return {"auto", "uring", "threads"}; }

absl::Status AddListenAddress(const std::string& value, size_t index, Config& config) {
  KVLOFT_ASSIGN_OR_RETURN(Address address, ReadListenAddress(value));
  config.listen.resize(index);
  if (std::ranges::count(config.listen, address.target, &Address::target) > 0) {
    return InvalidArgument("'", value, "' is given twice; remove one");
  }
  config.listen.push_back(std::move(address));
  return absl::OkStatus();
}

std::vector<Rule<Config>> DaemonRules() {
  return {
      {{"listen", "ADDRESS",
        "unix://PATH or HOST:PORT; may repeat (default: $KVLOFT_ADDRESS if it is a Unix socket, "
        "or else the default socket)",
        true},
       AddListenAddress},
      {{"metrics", "HOST:PORT|off",
        "Where /metrics, /healthz and /readyz are served (default: 127.0.0.1:9464)"},
       [](const std::string& value, size_t, Config& config) {
         config.metrics_chosen = true;
         return Assign(ReadMetricsAddress(value), config.metrics);
       }},
      {{"memory", "SIZE",
        "Size of the memory pool, such as 64GiB (default: the size it had, or else a quarter of "
        "what fits)"},
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadCapacity(value), config.memory_bytes);
       }},
      {{"memory-path", "FOLDER",
        "Folder of the pool, on tmpfs (default: /dev/shm/kvloft, with -UID unless root)"},
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadFolder(value), config.memory_path);
       }},
      {{"policy", "adaptive|lru|arc", "What is evicted first (default: adaptive)"},
       [](const std::string& value, size_t, Config& config) -> absl::Status {
         KVLOFT_ASSIGN_OR_RETURN(const size_t choice,
                                 ReadChoice(value, {kPolicyNames.begin(), kPolicyNames.end()}));
         config.policy = static_cast<Policy>(choice);
         return absl::OkStatus();
       }},
      {{"threads", "N", "Threads that copy and checksum (default: the usable cores, at most 16)"},
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadThreads(value), config.threads);
       }},
  };
}

std::vector<Rule<DiskOptions>> DiskRules() {
  return {
      {{"type", "disk", "The kind of tier"},
       [](const std::string& value, size_t, DiskOptions&) {
         return ReadChoice(value, {"disk"}).status();
       }},
      {{"path", "FOLDER", "A folder on a local drive; repeat it for several drives", true},
       [](const std::string& value, size_t, DiskOptions& disk) {
         return Assign(ReadFolder(value), disk.paths.emplace_back());
       }},
      {{"size", "SIZE", "Of all its drives together (default: 80% of their free space)"},
       [](const std::string& value, size_t, DiskOptions& disk) {
         return Assign(ReadCapacity(value), disk.size_bytes);
       }},
      {{"name", "NAME", "In status and metrics (default: disk, disk2, and so on)"},
       [](const std::string& value, size_t, DiskOptions& disk) {
         return Assign(ReadTierName(value), disk.name);
       }},
      {{"io", "auto|uring|threads", "auto is io_uring where the kernel allows it (default: auto)"},
       [](const std::string& value, size_t, DiskOptions& disk) -> absl::Status {
         KVLOFT_ASSIGN_OR_RETURN(const size_t choice, ReadChoice(value, IoEngineNames()));
         disk.io = static_cast<IoEngine>(choice);
         return absl::OkStatus();
       }},
  };
}

template <typename Target>
std::vector<KeyHelp> KeysOf(const std::vector<Rule<Target>>& rules) {
  std::vector<KeyHelp> keys(rules.size());
  std::ranges::transform(rules, keys.begin(), &Rule<Target>::key);
  return keys;
}

bool HasKey(const std::vector<KeyHelp>& keys, const std::string& name) {
  return std::ranges::count(keys, name, &KeyHelp::name) > 0;
}

absl::Status UnknownKey(const std::string& written, bool in_tier) {
  const std::string key = CanonicalKey(written);
  const std::string start = absl::StrCat("unknown key '", written, "'; ");
  if (absl::StrContains(key, ':')) return InvalidArgument(start, "put a space after the colon");
  if (HasKey(in_tier ? DaemonKeys() : DiskTierKeys(), key)) {
    return InvalidArgument(start, in_tier ? "it is a setting of the daemon, so move it out of the "
                                            "tier, whose own size is 'size'"
                                          : "it is a setting of a tier, so indent it under tiers; "
                                            "the pool has 'memory' and 'memory-path'");
  }
  std::vector<std::string> names;
  for (const KeyHelp& known : in_tier ? DiskTierKeys() : DaemonKeys()) names.push_back(known.name);
  if (!in_tier) names.emplace_back("tiers");
  return InvalidArgument(start, Suggest(key, names));
}

template <typename Target>
absl::Status ApplyValues(const Rule<Target>& rule, const Setting& setting, Target& target) {
  const std::vector<std::string>& values = setting.values;
  if (setting.nested) {
    return InvalidArgument("it takes ", rule.key.value,
                           ", and has keys or lists under it; check the indentation");
  }
  if (values.empty() || std::ranges::count(values, "") > 0) {
    return InvalidArgument("the value is missing; write ", rule.key.value, ", or remove the key");
  }
  if (values.size() > (rule.key.repeats ? kMaxValues : 1)) {
    return InvalidArgument(values.size(), " values are given; keep ",
                           rule.key.repeats ? absl::StrCat("at most ", kMaxValues) : "one");
  }
  for (size_t i = 0; i < values.size(); ++i) {
    KVLOFT_RETURN_IF_ERROR(rule.apply(values[i], i, target));
  }
  return absl::OkStatus();
}

// `tier` is the label of the tier that the settings belong to, or empty for the daemon's.
template <typename Target>
absl::Status Apply(const std::vector<Rule<Target>>& rules, const std::vector<Setting>& settings,
                   const std::string& tier, Target& target) {
  std::map<std::string, std::string> first_seen;
  for (const Setting& setting : settings) {
    const auto located = [&](const absl::Status& status) {
      return At(setting.where, At(tier, status));
    };
    const std::string key = CanonicalKey(setting.key);
    const auto rule = std::ranges::find(rules, key, [](const auto& each) { return each.key.name; });
    if (rule == rules.end()) return located(UnknownKey(setting.key, !tier.empty()));
    if (const auto [first, is_new] = first_seen.emplace(key, setting.where); !is_new) {
      const std::string other = first->second == setting.where ? "" : ", first in " + first->second;
      return located(InvalidArgument(key, " is given twice", other, "; ",
                                     rule->key.repeats ? "write one list" : "remove one"));
    }
    const bool is_flag = setting.where.empty() && tier.empty();
    KVLOFT_RETURN_IF_ERROR(
        located(WithContext(is_flag ? "--" + key : key, ApplyValues(*rule, setting, target))));
  }
  return absl::OkStatus();
}

}  // namespace

std::vector<KeyHelp> DaemonKeys() { return KeysOf(DaemonRules()); }
std::vector<KeyHelp> DiskTierKeys() { return KeysOf(DiskRules()); }
std::string IoEngineName(IoEngine engine) { return IoEngineNames()[static_cast<size_t>(engine)]; }

absl::Status ApplyDaemonSettings(const std::vector<Setting>& settings, Config& config) {
  return Apply(DaemonRules(), settings, "", config);
}

absl::StatusOr<DiskOptions> ReadTierSettings(const TierSettings& tier, size_t index) {
  // The type is judged first, because the other keys depend on it.
  std::vector<Setting> type;
  std::ranges::copy_if(tier.settings, std::back_inserter(type),
                       [](const Setting& setting) { return CanonicalKey(setting.key) == "type"; });
  const std::string untyped = absl::StrCat("tier ", index + 1);
  DiskOptions disk{.name = ""};
  KVLOFT_RETURN_IF_ERROR(Apply(DiskRules(), type, untyped, disk));

  const std::string label = type.empty() ? untyped : TierLabel(index);
  KVLOFT_RETURN_IF_ERROR(Apply(DiskRules(), tier.settings, label, disk));
  if (type.empty()) {
    return At(tier.where, InvalidArgument(label, ": type is missing; this version has: disk"));
  }
  if (disk.paths.empty()) {
    return At(tier.where,
              InvalidArgument(label, ": path is missing; name a folder on a local drive"));
  }
  return disk;
}

}  // namespace kvloft
