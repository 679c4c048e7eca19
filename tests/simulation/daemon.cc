#include "tests/simulation/daemon.h"

#include "common/status.h"
#include "server/tiers/disk/disk_tier.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/scheduler.h"

namespace kvloft::simulation {
namespace {

CacheOptions OptionsFor(const World& world) {
  CacheOptions options;
  for (size_t i = 0; i < world.disks.size(); ++i) {
    options.tiers.push_back({.name = absl::StrCat("disk", i),
                             .timeout = absl::Milliseconds(400),
                             .admit_all = world.roomy || dice.OneIn(2)});
  }
  for (uint32_t tenant = 0; tenant < kTenants; ++tenant) {
    options.retention.tenants.push_back({.name = Space{tenant}.tenant_name(),
                                         .ttl = world.model.ttl[tenant],
                                         .quotas = {{.percent = 100 * world.share}}});
  }
  return options;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Daemon>> Daemon::Start(const World& world) {
  std::unique_ptr<Daemon> daemon(new Daemon);
  KVLOFT_RETURN_IF_ERROR(daemon->OpenTiers(world));
  std::vector<Tier*> tiers;
  tiers.reserve(daemon->tiers_.size());
  for (const auto& tier : daemon->tiers_) tiers.push_back(tier.get());
  daemon->cache_ = std::make_unique<Cache>(*daemon->pool_, tiers, daemon->workers_, daemon->clock_,
                                           OptionsFor(world));
  daemon->ticker_ = std::thread(&Daemon::Tick, daemon.get());
  daemon->cache_->ProbeTiers([] { return false; });
  return daemon;
}

Daemon::~Daemon() {
  stopping_ = true;
  if (ticker_.joinable()) ticker_.join();
}

absl::Status Daemon::OpenTiers(const World& world) {
  for (const Disk& disk : world.disks) {
    const DiskOptions options{.name = absl::StrCat("disk", tiers_.size()),
                              .paths = disk.folders,
                              .size_bytes = disk.pages * disk.folders.size() * kPageBytes,
                              .io = IoEngine::kThreads,
                              .policy = world.policy};
    KVLOFT_ASSIGN_OR_RETURN(tiers_.emplace_back(), OpenDiskTier(options));
  }
  KVLOFT_ASSIGN_OR_RETURN(
      pool_, Pool::Open({kPoolFolder, world.pool_pages * kPageBytes, world.policy}, {}));
  return absl::OkStatus();
}

// Unevenly, since a seed's traffic lasts about as long as one interval.
void Daemon::Tick() {
  while (!stopping_) {
    cache_->Tick();
    Sleep(Cache::kTickInterval / dice.Pick({1, 10}));
  }
}

}  // namespace kvloft::simulation
