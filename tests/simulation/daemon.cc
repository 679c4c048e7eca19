#include "tests/simulation/daemon.h"

#include "common/status.h"
#include "server/arena/format/former_volumes.h"
#include "server/tiers/disk/disk_tier.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/scheduler.h"

namespace kvloft::simulation {

void DaemonSettings::AddDisk(const std::vector<std::string>& folders, uint64_t pages,
                             bool admit_all) {
  DiskOptions options{.name = absl::StrCat("disk", tiers.size()),
                      .paths = folders,
                      .size_bytes = pages * folders.size() * kPageBytes,
                      .io = IoEngine::kThreads,
                      .policy = pool.policy};
  AddTier({.name = options.name, .timeout = absl::Milliseconds(400), .admit_all = admit_all},
          [options](const TierConfig& config) mutable {
            options.former_volumes = config.former_volumes;
            options.timeout = config.timeout;
            options.stop_timeout = absl::Seconds(3);  // As in the daemon.
            return OpenDiskTier(options);
          });
  drives.insert(drives.end(), folders.begin(), folders.end());
}

void DaemonSettings::AddTier(TierConfig config, OpenTier open) {
  tiers.push_back(std::move(config));
  openers.push_back(std::move(open));
}

RetentionConfig RetentionOf(const Ttls& ttls, double share) {
  RetentionConfig retention;
  for (uint32_t tenant = 0; tenant < kTenants; ++tenant) {
    retention.tenants.push_back({.name = Space{tenant}.tenant_name(),
                                 .ttl = ttls[tenant],
                                 .quotas = {{.percent = 100 * share}}});
  }
  return retention;
}

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const DaemonSettings& settings) {
  std::unique_ptr<Daemon> daemon(new Daemon);
  std::vector<Tier*> tiers;
  std::vector<std::string> folders = settings.drives;
  folders.push_back(settings.pool.path);
  const FormerVolumes former_volumes = RecallVolumes(folders);
  for (size_t i = 0; i < settings.tiers.size(); ++i) {
    TierConfig config = settings.tiers[i];
    config.former_volumes = former_volumes;
    KVLOFT_ASSIGN_OR_RETURN(daemon->tiers_.emplace_back(), settings.openers[i](config));
    tiers.push_back(daemon->tiers_.back().get());
  }
  KVLOFT_ASSIGN_OR_RETURN(daemon->pool_, Pool::Open(settings.pool, {}));
  daemon->cache_ = std::make_unique<Cache>(
      *daemon->pool_, tiers, daemon->workers_, daemon->clock_,
      CacheOptions{.tiers = settings.tiers, .retention = settings.retention});
  daemon->ticker_ = std::thread(&Daemon::Tick, daemon.get());
  daemon->cache_->ProbeTiers([] { return false; });
  return daemon;
}

Daemon::~Daemon() {
  stopping_ = true;
  if (ticker_.joinable()) ticker_.join();
}

// Unevenly, since a seed's traffic lasts about as long as one interval.
void Daemon::Tick() {
  while (!stopping_) {
    cache_->Tick();
    Sleep(Cache::kTickInterval / dice.Pick({1, 10}));
  }
}

}  // namespace kvloft::simulation
