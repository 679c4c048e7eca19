#include "server/config/config.h"

#include <unistd.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>

#include "common/status.h"
#include "common/thread_pool.h"
#include "server/config/access_schema.h"
#include "server/config/retention_schema.h"
#include "server/config/schema.h"
#include "server/config/tier_schema.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

constexpr int kMaxDefaultThreads = 16;

Config DefaultConfig() {
  return {
      .metrics = "127.0.0.1:9464",
      .memory_path =
          geteuid() == 0 ? "/dev/shm/kvloft" : absl::StrCat("/dev/shm/kvloft-", geteuid()),
      .threads = std::min(UsableCores(), kMaxDefaultThreads),
  };
}

// Where local clients look, unless that is TCP: a port is opened only on request.
absl::StatusOr<Address> DefaultListenAddress() {
  const std::string wanted = DefaultClientAddress();
  if (!wanted.starts_with("unix:")) return ParseAddress(DefaultSocketAddress());
  absl::StatusOr<Address> address = ParseAddress(wanted);
  return address.ok() ? address : WithContext("KVLOFT_ADDRESS", address.status());
}

// The items of a list, from the last source that has it.
std::vector<ItemSettings> ListOf(const std::string& name, const Settings& file,
                                 const Settings& flags) {
  for (const Settings* source : {&flags, &file}) {
    if (const auto list = source->lists.find(name); list != source->lists.end())
      return list->second;
  }
  return {};
}

YAML::Node ItemNode(const std::vector<Setting>& settings) {
  YAML::Node item;
  for (const Setting& setting : settings) {
    item[setting.key] =
        setting.values.size() == 1 ? YAML::Node(setting.values[0]) : YAML::Node(setting.values);
  }
  return item;
}

}  // namespace

absl::StatusOr<Config> MakeConfig(const Settings& file, const Settings& flags) {
  Config config = DefaultConfig();
  KVLOFT_RETURN_IF_ERROR(ApplyDaemonSettings(file.settings, config));
  KVLOFT_RETURN_IF_ERROR(ApplyDaemonSettings(flags.settings, config));
  KVLOFT_ASSIGN_OR_RETURN(config.tiers, ReadTiers(ListOf("tiers", file, flags), config));
  if (config.listen.empty()) {
    KVLOFT_ASSIGN_OR_RETURN(config.listen.emplace_back(), DefaultListenAddress());
  }
  KVLOFT_ASSIGN_OR_RETURN(config.access.tenants, ReadTenants(ListOf("tenants", file, flags)));
  KVLOFT_RETURN_IF_ERROR(CheckAccess(config.access, config.listen));
  KVLOFT_RETURN_IF_ERROR(CheckQuotas(config));
  return config;
}

std::string FormatConfig(const Config& config) {
  YAML::Node root;
  for (const Address& address : config.listen) root["listen"].push_back(address.target);
  root["metrics"] = config.metrics.value_or("off");
  if (config.memory_bytes) root["memory"] = ExactSize(*config.memory_bytes);
  root["memory-path"] = config.memory_path;
  root["policy"] = NameOf(config.policy);
  root["threads"] = config.threads;
  if (config.ttl != absl::InfiniteDuration()) root["ttl"] = FormatTtl(config.ttl);
  root["log-format"] = kLogFormatNames[static_cast<size_t>(config.log_format)];
  for (const TierConfig& tier : config.tiers) root["tiers"].push_back(ItemNode(SettingsOf(tier)));
  for (const Setting& setting : SettingsOf(config.access)) root[setting.key] = setting.values[0];
  for (const TenantOptions& tenant : config.access.tenants) {
    root["tenants"].push_back(ItemNode(SettingsOf(tenant)));
  }
  return YAML::Dump(root) + "\n";
}

}  // namespace kvloft
