#include "server/config/config.h"

#include <unistd.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <filesystem>
#include <map>

#include "common/size.h"
#include "common/status.h"
#include "common/workers.h"
#include "server/config/schema.h"

namespace kvloft {
namespace {

constexpr int kMaxDefaultThreads = 16;
constexpr size_t kMaxTiers = 16;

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

absl::StatusOr<std::vector<DiskOptions>> ReadTiers(const std::vector<TierSettings>& written) {
  std::vector<DiskOptions> tiers;
  const auto taken = [&tiers](const std::string& name) {
    return std::ranges::count(tiers, name, &DiskOptions::name) > 0;
  };
  for (size_t i = 0; i < written.size(); ++i) {
    if (i == kMaxTiers) {
      return At(written[i].where, InvalidArgument("there are more than ", kMaxTiers,
                                                  " tiers; give one tier several paths"));
    }
    KVLOFT_ASSIGN_OR_RETURN(DiskOptions tier, ReadTierSettings(written[i], i));
    if (!tier.name.empty() && taken(tier.name)) {
      return At(written[i].where, InvalidArgument(TierLabel(i), ": name: an earlier tier is also ",
                                                  "called '", tier.name, "'; choose another"));
    }
    tiers.push_back(std::move(tier));
  }
  for (size_t i = 0; i < tiers.size(); ++i) {
    for (size_t number = i + 1; tiers[i].name.empty(); ++number) {
      const std::string name = number == 1 ? "disk" : absl::StrCat("disk", number);
      if (!taken(name)) tiers[i].name = name;
    }
  }
  return tiers;
}

// One spelling for all the ways to reach a folder, which need not exist.
std::string FolderIdentity(const std::string& path) {
  std::error_code error;
  const std::filesystem::path resolved = std::filesystem::weakly_canonical(path, error);
  return ((error ? std::filesystem::path(path) : resolved) / "").lexically_normal().string();
}

absl::Status CheckFoldersDiffer(const Config& config, const std::vector<TierSettings>& written) {
  std::map<std::string, std::string> owners = {
      {FolderIdentity(config.memory_path), "the memory pool (memory-path)"}};
  for (size_t i = 0; i < config.tiers.size(); ++i) {
    for (const std::string& path : config.tiers[i].paths) {
      const auto [owner, is_new] = owners.emplace(FolderIdentity(path), TierLabel(i));
      if (is_new) continue;
      return At(written[i].where,
                InvalidArgument(TierLabel(i), ": path: ", path, " is already the folder of ",
                                owner->second, "; give each a folder of its own"));
    }
  }
  return absl::OkStatus();
}

// The shortest spelling that loses nothing.
std::string ExactSize(uint64_t size_bytes) {
  std::string shortest = absl::StrCat(size_bytes);
  for (const char* unit : {"KiB", "MiB", "GiB", "TiB", "KB", "MB", "GB", "TB"}) {
    const uint64_t unit_bytes = *ParseSize(absl::StrCat(1, unit));
    const std::string text = absl::StrCat(size_bytes / unit_bytes, unit);
    if (size_bytes % unit_bytes == 0 && text.size() <= shortest.size()) shortest = text;
  }
  return shortest;
}

}  // namespace

absl::StatusOr<Config> MakeConfig(const Settings& file, const Settings& flags) {
  Config config = DefaultConfig();
  std::vector<TierSettings> written_tiers;
  for (const Settings* source : {&file, &flags}) {
    KVLOFT_RETURN_IF_ERROR(ApplyDaemonSettings(source->settings, config));
    if (!source->tiers) continue;
    written_tiers = *source->tiers;
    KVLOFT_ASSIGN_OR_RETURN(config.tiers, ReadTiers(written_tiers));
  }
  for (DiskOptions& disk : config.tiers) disk.policy = config.policy;
  if (config.listen.empty()) {
    KVLOFT_ASSIGN_OR_RETURN(config.listen.emplace_back(), DefaultListenAddress());
  }
  KVLOFT_RETURN_IF_ERROR(CheckFoldersDiffer(config, written_tiers));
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
  for (const DiskOptions& disk : config.tiers) {
    YAML::Node tier;
    tier["type"] = "disk";
    tier["name"] = disk.name;
    tier["path"] = disk.paths;
    if (disk.size_bytes) tier["size"] = ExactSize(*disk.size_bytes);
    tier["io"] = IoEngineName(disk.io);
    root["tiers"].push_back(tier);
  }
  return YAML::Dump(root) + "\n";
}

std::string TierLabel(size_t index) { return absl::StrCat("tier ", index + 1, " (disk)"); }

}  // namespace kvloft
