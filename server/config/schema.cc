#include "server/config/schema.h"

#include <algorithm>
#include <iterator>

#include "common/status.h"
#include "server/config/access_schema.h"
#include "server/config/retention_schema.h"
#include "server/config/rules.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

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
  std::vector<Rule<Config>> rules = {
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
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadPolicy(value), config.policy);
       }},
      {{"threads", "N", "Threads that copy and checksum (default: the usable cores, at most 16)"},
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadThreads(value), config.threads);
       }},
      {{"ttl", "DURATION|off",
        "Erases a chunk this long after it was stored, such as 24h (default: off)"},
       [](const std::string& value, size_t, Config& config) {
         return Assign(ReadTtl(value), config.ttl);
       }},
      {{"log-format", "text|json", "Of the log on standard error (default: text)"},
       [](const std::string& value, size_t, Config& config) -> absl::Status {
         KVLOFT_ASSIGN_OR_RETURN(const size_t choice, ReadChoice(value, {kLogFormatNames.begin(),
                                                                         kLogFormatNames.end()}));
         config.log_format = static_cast<LogFormat>(choice);
         return absl::OkStatus();
       }},
  };
  std::ranges::copy(AccessRules(), std::back_inserter(rules));
  return rules;
}

std::string WhereItBelongs(const std::string& key) {
  for (const TierType& type : TierTypes()) {
    if (HasKey(TierKeys(type), key)) {
      return "it is a setting of a tier, so indent it under tiers; the pool has 'memory' and "
             "'memory-path'";
    }
  }
  return HasKey(TenantKeys(), key) ? "it is a setting of a tenant, so indent it under tenants" : "";
}

}  // namespace

std::vector<KeyHelp> DaemonKeys() { return KeysOf(DaemonRules()); }

absl::Status ApplyDaemonSettings(const std::vector<Setting>& settings, Config& config) {
  return ApplyRules(DaemonRules(), settings, {.where_it_belongs = WhereItBelongs}, config);
}

}  // namespace kvloft
