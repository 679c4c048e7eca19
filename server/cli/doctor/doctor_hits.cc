#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/size.h"
#include "server/cli/doctor/doctor_finding.h"

namespace kvloft {
namespace {

using Json = nlohmann::json;
using Findings = std::vector<Finding>;
using enum Severity;

// A reason for misses is reported once it accounts for this share of the tokens looked up.
constexpr double kNotableShare = 0.1;
constexpr double kLowHitRate = 0.5;

// A reason for misses whose count in the status is enough to give advice on.
struct Reason {
  const char* name;
  const char* check;
  const char* meaning;
  const char* fix;
};
constexpr std::array<Reason, 14> kReasons = {{
    {"too_slow", "restores_declined",
     "were held, but their restores were declined because the engine computes them sooner",
     "use a faster tier or a larger pool (`kvloft plan` shows the crossover), or set the "
     "connector's restore to \"always\""},
    {"declined", "stores_declined",
     "were offered, but the pool was too small to take them or no tier admitted them",
     "raise memory above the longest prompt's KV; see dropped_chunks in `kvloft status`, and the "
     "tier's admit and write-budget"},
    {"tier_down", "tier_down", "were on a tier that was down",
     "see the tier's last_error in `kvloft status`"},
    {"not_loaded", "not_loaded", "were found, but the engine did not load them in time",
     "raise the connector's lookup_timeout_seconds, or give the engine more KV memory"},
    {"incomplete", "incomplete", "lacked the sliding window or the recurrent state at that point",
     "set vLLM's --prefix-cache-retention-interval, so that they are stored more often"},
    {"damaged", "damaged", "failed their checksum", "run `kvloft fsck`, and check the drive"},
    {"io_error", "io_error", "could not be read", "check the tier's drive or mount"},
    {"deadline", "deadline", "were in loads that stalled or ran out of time",
     "raise the connector's timeout_seconds, or use a faster tier"},
    {"copy_failed", "copy_failed", "could not be copied to the engine",
     "run `kvloft doctor --gpu`"},
    {"failed", "stores_failed", "had been in stores that broke off",
     "see the engine's log, and its last_error in `kvloft status`"},
    {"expired", "expired", "had outlived the TTL", "raise ttl, if your retention rules allow it"},
    {"purged", "purged", "had been purged",
     "hits return as the cache fills again; if they do not, find out what keeps purging"},
    {"over_quota", "over_quota", "were held, but the tenant had leased all that it may",
     "raise the tenant's quota, or memory"},
    {"cancelled", "cancelled", "were in loads that the engine gave up",
     "see the engine's log; if its deadline ended them, raise the connector's timeout_seconds"},
}};

double NumberOrZero(const Json& object, const char* key) { return object.value(key, 0.0); }
std::string TextOrEmpty(const Json& object, const char* key) { return object.value(key, ""); }
std::string Percent(double share) { return absl::StrFormat("%.0f%%", 100 * share); }

double HitRate(const Json& counts) {
  return NumberOrZero(counts, "hit_tokens") / std::max(NumberOrZero(counts, "lookup_tokens"), 1.0);
}

double MissedShare(const Json& space, const char* reason) {
  return NumberOrZero(space.at("missed_tokens"), reason) /
         std::max(NumberOrZero(space, "lookup_tokens"), 1.0);
}

void CheckAudits(const std::string& who, const Json& engine, Findings& findings) {
  for (const Json& space : engine.value("stopped_namespaces", Json::array())) {
    findings.push_back(
        {"audit_stopped", kProblem,
         absl::StrCat(who, " has stopped using namespace ", TextOrEmpty(space, "name"),
                      " because its hits failed the audit: ", TextOrEmpty(space, "reason")),
         "run `kvloft purge --namespace` with that name, find what differs between the engines "
         "that share it, and restart the engine"});
  }
}

void CheckEngines(const Json& engines, Findings& findings) {
  if (engines.empty()) {
    findings.push_back({"no_engine", kProblem, "no engine is attached",
                        "start vLLM with the KvloftConnector in --kv-transfer-config, give it this "
                        "daemon's socket as its address, and look for \"kvloft\" in its log"});
  }
  for (const Json& engine : engines) {
    const std::string who =
        absl::StrCat(TextOrEmpty(engine, "engine"), " rank ", NumberOrZero(engine, "rank"));
    CheckAudits(who, engine, findings);
    const std::string path = TextOrEmpty(engine, "copy_path");
    const std::string error = TextOrEmpty(engine, "last_error");
    const bool about_gpu = absl::StrContains(error, "CUDA") || absl::StrContains(error, "GPU") ||
                           absl::StrContains(error, "NVIDIA");
    if (about_gpu && (path.empty() || path == "staged")) {
      findings.push_back(
          {"cuda_ipc_failed", path.empty() ? kProblem : kWarning,
           absl::StrCat(
               "CUDA IPC failed for ", who,
               path.empty() ? ", so it moves nothing: " : ", so its copies are staged: ", error),
           "give the daemon the driver and the engine's GPUs, and run `kvloft doctor --gpu` beside "
           "it; with copy_path \"auto\" the engine stages its copies meanwhile"});
    } else if (!error.empty()) {
      findings.push_back({"engine_error", kWarning, absl::StrCat(who, " last met: ", error),
                          "if it recurs, see the engine's log"});
    }
  }
}

void CheckTiers(const Json& tiers, Findings& findings) {
  for (const Json& tier : tiers) {
    const std::string name = "tier " + TextOrEmpty(tier, "name");
    if (!tier.value("healthy", true)) {
      findings.push_back({"tier_unhealthy", kProblem,
                          absl::StrCat(name, " is unhealthy: ", TextOrEmpty(tier, "last_error")),
                          "repair its drive, mount or server; the daemon takes it back by itself"});
    }
    for (const Json& drive : tier.value("drives", Json::array())) {
      if (drive.value("healthy", true)) continue;
      findings.push_back(
          {"drive_unhealthy", kProblem,
           absl::StrCat("drive ", TextOrEmpty(drive, "path"), " of ", name,
                        " is unhealthy: ", TextOrEmpty(drive, "last_error")),
           absl::StrCat("repair, mount or replace it, and the daemon takes it back by itself; if "
                        "the old drive is gone for good, run 'kvloft retire ",
                        TextOrEmpty(drive, "path"), "', or purges keep waiting for it")});
    }
    const double dropped = NumberOrZero(tier.at("dropped_chunks"), "backlog");
    if (dropped >
        kNotableShare * (NumberOrZero(tier, "chunks") + NumberOrZero(tier, "evicted_chunks"))) {
      findings.push_back({"tier_too_slow", kWarning,
                          absl::StrFormat("%s lost %.0f chunks that left the pool before it could "
                                          "write them",
                                          name, dropped),
                          "raise memory, or add drives to the tier"});
    }
  }
}

// Returns the fields that identify a namespace. Its geometry counts just as its fingerprint does.
std::map<std::string, std::string> Identity(const Json& space) {
  auto fields = space.at("fingerprint").get<std::map<std::string, std::string>>();
  fields.emplace("chunk_tokens", space.at("chunk_tokens").dump());
  fields.emplace("groups", space.at("groups").dump());
  return fields;
}

std::vector<std::string> Differences(const Json& space, const Json& other) {
  std::map<std::string, std::array<std::string, 2>> sides;
  for (const auto& [field, value] : Identity(space)) sides[field][0] = value;
  for (const auto& [field, value] : Identity(other)) sides[field][1] = value;
  std::vector<std::string> differences;
  for (const auto& [field, values] : sides) {
    if (values[0] == values[1]) continue;
    const auto [first, second] = std::minmax(values[0], values[1]);
    differences.push_back(
        absl::StrCat(field, " ('", first.substr(0, 80), "' and '", second.substr(0, 80), "')"));
  }
  return differences;
}

// Compares each namespace that has a low hit rate with the most similar one of the same name.
// Returns the names whose fingerprint has changed.
std::set<std::string> CheckFingerprints(const Json& spaces, Findings& findings) {
  std::set<std::string> names;
  std::set<std::string> texts;
  for (const Json& space : spaces) {
    if (HitRate(space) >= kLowHitRate) continue;
    std::vector<std::string> fewest;
    for (const Json& other : spaces) {
      if (&other == &space || other.at("name") != space.at("name") ||
          other.at("tenant") != space.at("tenant")) {
        continue;
      }
      const std::vector<std::string> differences = Differences(space, other);
      if (fewest.empty() || differences.size() < fewest.size()) fewest = differences;
    }
    if (fewest.empty()) continue;
    names.insert(TextOrEmpty(space, "name"));
    texts.insert(absl::StrCat(TextOrEmpty(space, "name"), ": the fingerprint changed in ",
                              absl::StrJoin(fewest, ", "),
                              ", and chunks are not shared across that"));
  }
  for (const std::string& text : texts) {
    findings.push_back({"fingerprint_changed", kWarning, text,
                        "if the change was not meant, start every engine with the same setting; if "
                        "it was, hits return as the cache fills again"});
  }
  return names;
}

Finding TierTooSmall(const std::string& lead, const Json& tiers) {
  const Json& largest =
      *std::max_element(tiers.begin(), tiers.end(), [](const Json& a, const Json& b) {
        return NumberOrZero(a, "capacity_bytes") < NumberOrZero(b, "capacity_bytes");
      });
  const auto size = [](const Json& object) {
    return FormatSize(object.at("capacity_bytes").get<uint64_t>());
  };
  std::string fix = "enlarge it, or add a larger tier";
  const Json& curve = largest.at("hit_rate_curve");
  for (const Json& point : curve) {
    const double rate = NumberOrZero(point, "hit_rate");
    if (NumberOrZero(point, "scale") <= 1 || rate == 0 ||
        rate < 0.9 * NumberOrZero(curve.back(), "hit_rate")) {
      continue;
    }
    absl::StrAppend(&fix, "; at ", size(point), " it would hit about ", Percent(rate));
    break;
  }
  return {"tier_too_small", kProblem,
          absl::StrCat(lead, "had been stored and were evicted, so tier ",
                       TextOrEmpty(largest, "name"), " (", size(largest), ") is too small"),
          fix};
}

// Looks for causes of misses in the requests themselves rather than in the daemon.
void CheckRequests(const Json& space, bool fingerprint_changed, Findings& findings) {
  const std::string name = TextOrEmpty(space, "name");
  const double lookups = NumberOrZero(space, "lookups");
  const double held = NumberOrZero(space, "engine_tokens");
  const double looked_up = NumberOrZero(space, "lookup_tokens");
  const double fresh = MissedShare(space, "never_seen");
  const bool wants_nothing_old = looked_up == 0 || fresh > 1 - kNotableShare;
  if (2 * NumberOrZero(space, "short_lookups") > lookups) {
    findings.push_back(
        {"short_prompts", kWarning,
         absl::StrCat(name, ": ", Percent(NumberOrZero(space, "short_lookups") / lookups),
                      " of the prompts are shorter than a chunk of ",
                      NumberOrZero(space, "chunk_tokens"),
                      " tokens, and only whole chunks are kept"),
         "lower the connector's chunk_tokens; prompts this short may be quicker to compute "
         "anyway"});
  } else if (wants_nothing_old && held > kNotableShare * (held + looked_up)) {
    findings.push_back(
        {"gpu_cache_suffices", kWarning,
         absl::StrCat(name, ": the GPU's own cache serves everything that is used again (",
                      Percent(held / (held + looked_up)), " of all tokens)"),
         "nothing is wrong: hits begin when the GPU overflows or the engine restarts, and `kvloft "
         "plan` shows at what load; a benchmark needs more users or longer prompts"});
  } else if (fresh > 1 - kNotableShare && !fingerprint_changed) {
    findings.push_back(
        {"new_prompts", kWarning,
         absl::StrCat(name, ": ", Percent(fresh), " of the tokens looked up had never been stored"),
         "wait if the cache is new; otherwise keep what changes, such as a time, away from the "
         "start of prompts, and route a conversation's turns to one node"});
  }
}

void CheckMisses(const Json& space, const Json& tiers, Findings& findings) {
  const auto lead = [&](double share) {
    return absl::StrCat(TextOrEmpty(space, "name"), ": ", Percent(share),
                        " of the tokens looked up ");
  };
  if (const double share = MissedShare(space, "evicted"); share >= kNotableShare) {
    findings.push_back(TierTooSmall(lead(share), tiers));
  }
  for (const Reason& reason : kReasons) {
    const double share = MissedShare(space, reason.name);
    if (share < kNotableShare) continue;
    findings.push_back({reason.check, kWarning, lead(share) + reason.meaning, reason.fix});
  }
}

void CheckGpus(const Json& gpus, Findings& findings) {
  for (const Json& gpu : gpus) {
    if (gpu.value("healthy", true)) continue;
    findings.push_back({"gpu_failed", kProblem, TextOrEmpty(gpu, "error"),
                        "restart the daemon; until then its engines copy through a staging buffer "
                        "if they can"});
  }
}

Findings DiagnoseStatus(const Json& status) {
  Findings findings = {
      {"daemon", kOk,
       absl::StrFormat("version %s has hit %s of the %.0f tokens looked up since its start",
                       TextOrEmpty(status, "version"), Percent(HitRate(status)),
                       NumberOrZero(status, "lookup_tokens"))}};
  if (status.contains("only_tenant")) {
    findings.push_back(
        {"not_admin", kWarning,
         absl::StrCat("these findings cover only the tenant ", TextOrEmpty(status, "only_tenant"),
                      ", and lack the tiers' errors"),
         "to see all, call as a tenant that has admin=true, by its user or with --token-file"});
  }
  // A tenant that sees no engine may just be unable to see those of other tenants.
  if (!status.contains("only_tenant") || !status.at("engines").empty()) {
    CheckEngines(status.at("engines"), findings);
  }
  CheckTiers(status.at("tiers"), findings);
  CheckGpus(status.value("gpus", Json::array()), findings);
  const std::set<std::string> changed = CheckFingerprints(status.at("namespaces"), findings);
  for (const Json& space : status.at("namespaces")) {
    CheckMisses(space, status.at("tiers"), findings);
    CheckRequests(space, changed.contains(TextOrEmpty(space, "name")), findings);
  }
  return findings;
}

}  // namespace

absl::StatusOr<std::vector<Finding>> Diagnose(const std::string& status_json) {
  try {
    return DiagnoseStatus(Json::parse(status_json));
  } catch (const Json::exception& error) {
    return absl::FailedPreconditionError(
        absl::StrCat("its status cannot be read (", error.what(), ")"));
  }
}

}  // namespace kvloft
