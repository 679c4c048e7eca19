#include "bench/tier_counters.h"

#include <nlohmann/json.hpp>

#include "common/status.h"

namespace kvloft::bench {

absl::StatusOr<std::vector<TierCounters>> ReadTierCounters(const client::Client& client) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string text, client.StatusJson());
  std::vector<TierCounters> tiers;
  try {
    const auto status = nlohmann::json::parse(text);
    for (const nlohmann::json& tier : status.at("tiers")) {
      tiers.push_back({.name = tier.at("name"),
                       .type = tier.at("type"),
                       .hit_tokens = tier.at("hit_tokens"),
                       .read_bytes = tier.at("read_bytes"),
                       .written_bytes = tier.at("written_bytes"),
                       .backlog_bytes = tier.value("backlog_bytes", uint64_t{0}),
                       .chunks = tier.at("chunks")});
    }
  } catch (const nlohmann::json::exception& error) {
    return absl::InternalError(absl::StrCat("cannot read the daemon's status: ", error.what()));
  }
  if (tiers.empty()) return absl::InternalError("the daemon's status lists no tier");
  return tiers;
}

}  // namespace kvloft::bench
