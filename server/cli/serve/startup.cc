#include "server/cli/serve/startup.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>

#include "common/clock.h"
#include "common/log.h"
#include "common/size.h"
#include "common/status.h"
#include "common/unique_fd.h"
#include "server/arena/format/former_volumes.h"
#include "server/numa/topology.h"
#include "server/tiers/registry/open_tier.h"

namespace kvloft {
namespace {

constexpr absl::Duration kRoundTripWait = absl::Seconds(2);

// A stopped (SIGSTOP) daemon counts as answering: the kernel accepts for it, or reports a full
// queue.
bool Answers(const std::string& socket_path) {
  const UniqueFd probe(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  socket_path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  return connect(probe.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 ||
         errno == EAGAIN;
}

std::vector<std::string> OwnFoldersIn(const Config& config) {
  std::vector<std::string> folders = {config.memory_path};
  for (const TierConfig& tier : config.tiers) {
    if (!tier.type->traits.shared)
      std::ranges::copy(tier.Texts("path"), std::back_inserter(folders));
  }
  return folders;
}

void LogOpened(const TierState& tier) {
  LogInfo(tier.name, ": ", FormatSize(tier.capacity_bytes), " at ", tier.detail, "; adopted ",
          tier.chunks, " chunks (", FormatSize(tier.used_bytes), ")");
  if (tier.damaged_at_start > 0) {
    LogWarning(tier.name, ": left out ", tier.damaged_at_start, " damaged records and chunks");
  }
}

}  // namespace

absl::Status CheckSocketsAreFree(const Config& config) {
  for (const Address& address : config.listen) {
    if (!address.is_unix() || !Answers(address.socket_path)) continue;
    return absl::AlreadyExistsError(absl::StrCat("listen: another daemon is already serving ",
                                                 address.target,
                                                 "; stop it, or choose another --listen"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<HttpEndpoint>> StartMetrics(const Config& config) {
  if (!config.metrics) return nullptr;
  absl::StatusOr<std::unique_ptr<HttpEndpoint>> endpoint = HttpEndpoint::Start(*config.metrics);
  if (endpoint.ok()) return endpoint;
  if (config.metrics_chosen) return WithContext("metrics", endpoint.status());
  LogWarning("serving without metrics and health checks; --metrics: ", endpoint.status().message());
  return nullptr;
}

absl::StatusOr<std::vector<std::unique_ptr<Tier>>> OpenTiers(const Config& config) {
  std::vector<std::unique_ptr<Tier>> tiers;
  const FormerVolumes former_volumes = RecallVolumes(OwnFoldersIn(config));
  for (TierConfig each : config.tiers) {
    each.former_volumes = former_volumes;
    absl::StatusOr<std::unique_ptr<Tier>> tier = OpenTier(each);
    if (!tier.ok()) return WithContext(TierLabel(tiers.size(), *each.type), tier.status());
    LogOpened((*tier)->State());
    tiers.push_back(*std::move(tier));
  }
  return tiers;
}

absl::StatusOr<std::unique_ptr<Pool>> OpenPool(const Config& config) {
  absl::StatusOr<std::unique_ptr<Pool>> pool = Pool::Open({.path = config.memory_path,
                                                           .size_bytes = config.memory_bytes,
                                                           .policy = config.policy,
                                                           .sockets = ThisMachine()});
  if (!pool.ok()) return WithContext("memory pool (memory, memory-path)", pool.status());
  LogOpened((*pool)->State());
  return pool;
}

absl::Status TryTiers(const Config& config, Cache& cache) {
  const SteadyClock clock;
  const absl::Time deadline = clock.Now() + kRoundTripWait;
  const auto outcomes = cache.ProbeTiers([&] { return clock.Now() >= deadline; });
  for (size_t i = 0; i < outcomes.size(); ++i) {
    if (!outcomes[i]) {
      LogWarning(config.tiers[i].name, " has not answered yet; starting without waiting for it");
    } else if (absl::IsInvalidArgument(*outcomes[i])) {
      return WithContext(TierLabel(i, *config.tiers[i].type), *outcomes[i]);
    }
  }
  return absl::OkStatus();
}

}  // namespace kvloft
