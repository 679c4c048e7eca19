// `kvloft fsck`: asks the type of each tier to verify what the tier has stored.
#include <algorithm>
#include <filesystem>
#include <iostream>

#include "common/status.h"
#include "server/arena/format/arena_inspection.h"
#include "server/cli/commands.h"
#include "server/cli/fsck/fsck_report.h"
#include "server/config/values.h"

namespace kvloft {
namespace {

absl::StatusOr<TierConfig> TierInFolder(const std::string& written) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string folder, ReadFolder(written));
  std::error_code error;
  if (const std::filesystem::directory_iterator entries(folder, error); error) {
    return InvalidArgument("cannot read ", folder, ": ", error.message());
  }
  for (const TierType& type : TierTypes()) {
    if (type.recognise == nullptr || !type.recognise(folder)) continue;
    return TierConfig{.type = &type,
                      .name = folder,
                      .read_only = true,
                      .timeout = type.timeout,
                      .values = {{"path", {folder}}}};
  }
  return InvalidArgument(folder, " holds nothing of kvloft's; name the path of a tier or the pool");
}

TierCheck InspectPool(const std::string& folder, bool named) {
  Inspector inspector("memory", "memory");
  // A missing pool is normal, because no pool survives a reboot.
  if (std::error_code error; !named && !std::filesystem::exists(folder, error) && !error) {
    inspector.Note(absl::StrCat("there is no pool at ", folder));
    return inspector.Finish(absl::OkStatus());
  }
  return inspector.Finish(InspectArena(folder, inspector));
}

TierCheck InspectTier(TierConfig tier) {
  tier.read_only = true;
  Inspector inspector(tier.name, tier.type->name);
  if (tier.type->inspect != nullptr) return inspector.Finish(tier.type->inspect(tier, inspector));
  inspector.Note("this type of tier stores nothing");
  return inspector.Finish(absl::OkStatus());
}

absl::Status Outcome(const std::vector<TierCheck>& tiers) {
  absl::Status failure;
  std::string causes;
  for (const TierCheck& tier : tiers) {
    if (tier.status.ok()) continue;
    failure.Update(tier.status);
    // A tier that was given as a folder is named by its path, which its errors already contain.
    const std::string label = tier.name.starts_with('/') ? "" : tier.name;
    absl::StrAppend(&causes, causes.empty() ? "" : "\n", At(label, tier.status).message());
  }
  if (!failure.ok()) return {failure.code(), causes};
  if (std::ranges::all_of(tiers, [](const TierCheck& tier) { return tier.damaged == 0; })) {
    return absl::OkStatus();
  }
  return absl::DataLossError(
      "found damage; it needs no repair, because a daemon treats what is damaged as a miss");
}

}  // namespace

absl::Status RunFsck(const FsckArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(Config config, ReadConfig(arguments.config));
  for (const std::string& folder : arguments.folders) {
    KVLOFT_ASSIGN_OR_RETURN(config.tiers.emplace_back(), TierInFolder(folder));
  }
  const bool pool_named =
      std::ranges::count(arguments.config.settings, "memory-path", &Setting::key) > 0;
  const bool with_pool = pool_named || arguments.config.config_path;
  if (!with_pool && config.tiers.empty()) {
    return InvalidArgument("name what to check: a folder, --tier, --memory-path or --config");
  }
  std::vector<TierCheck> findings;
  const auto add = [&](TierCheck found) {
    if (!arguments.json) std::cout << FindingsText(found) << std::flush;
    findings.push_back(std::move(found));
  };
  if (with_pool) add(InspectPool(config.memory_path, pool_named));
  for (const TierConfig& tier : config.tiers) add(InspectTier(tier));
  if (arguments.json) std::cout << FindingsJson(findings) << std::flush;
  return Outcome(findings);
}

}  // namespace kvloft
