#include "tests/simulation/world.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <thread>

#include "tests/simulation/daemon.h"
#include "tests/simulation/engine.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/machine/scheduler.h"
#include "tests/simulation/machine/storage.h"
#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

// All chunks together take 156 at most.
constexpr uint64_t kRoomyPages = 256;
constexpr absl::Duration kTimeToSettle = absl::Seconds(45);

std::vector<std::string> FoldersOf(const World& world) {
  std::vector<std::string> folders = {kPoolFolder};
  for (const Disk& disk : world.disks) {
    folders.insert(folders.end(), disk.folders.begin(), disk.folders.end());
  }
  return folders;
}

DaemonSettings SettingsOf(const World& world) {
  DaemonSettings settings{.pool = {kPoolFolder, world.pool_pages * kPageBytes, world.policy},
                          .retention = RetentionOf(world.model.ttl, world.share)};
  for (const Disk& disk : world.disks) {
    settings.AddDisk(disk.folders, disk.pages, world.roomy || dice.OneIn(2));
  }
  return settings;
}

void CheckErased(const World& world) {
  for (const std::string& folder : FoldersOf(world)) {
    world.model.CheckErased(folder + "/kvloft.data");
  }
}

// What a file's damage costs while the daemon runs is only promised for drives.
void DamageAFile(World& world, bool running) {
  const std::vector<std::string> folders = FoldersOf(world);
  if (running && folders.size() == 1) return;
  const std::string path =
      folders[dice.Between(running ? 1 : 0, folders.size() - 1)] +
      dice.Pick({"/kvloft.data", "/kvloft.data", "/kvloft.table", "/kvloft.purges"});
  Trace("bits flip in ", path);
  world.model.NoteDamage();
  for (uint64_t flips = dice.Between(1, 20); flips > 0; --flips) FlipBit(path);
}

void JumpClock(World& world) {
  const absl::Duration step = absl::Seconds(dice.Pick({1, 40, 100, 100'000}));
  const uint64_t kind = dice.Below(3);
  Trace(kind == 0 ? "suspended for " : "the wall clock is set by ", kind == 1 ? "-" : "",
        absl::FormatDuration(step));
  world.model.NoteClockJump();
  // Each counts for 250 ms towards a tier's deadline, so two during one call open its breaker.
  if (kind == 0 && ThisThread() != 0 && ++world.suspensions > 1) {
    world.drives_fail = true;
    world.model.NoteDamage();
  }
  kind == 0 ? Suspend(step) : StepWallClock(kind == 1 ? -step : step);
}

// One run of the daemon, from its start to its stop unless it is killed first.
class Run {
 public:
  // `held` is what the last run held when it ended, if this one must find it all. It is replaced.
  Run(World& world, std::optional<std::set<ChunkName>>& held) : world_(world), held_(held) {}

  void Play() {
    const std::optional<std::set<ChunkName>> expected = std::exchange(held_, std::nullopt);
    auto daemon = Daemon::Start(SettingsOf(world_));
    if (!daemon.ok() && world_.drives_fail) return;
    daemon_ = Must(std::move(daemon));
    started = true;
    if (expected && !world_.drives_fail) CheckKept(*expected);
    Serve();
    SetDriveFaults({});
    if (dice.OneIn(4)) return Stop();  // With its cascades under way.
    Settle();
    if (!world_.drives_fail && !damaged_a_file_) held_ = Held();
    if (dice.OneIn(2)) KillWithin(100);
    Stop();
  }

  bool started = false;

 private:
  Cache& cache() { return daemon_->cache(); }

  void Serve() {
    ThreadPool gpu("gpu", 2);
    const uint32_t usual_tenant = dice.Below(kTenants);
    std::vector<std::thread> threads;
    for (uint64_t engines = dice.Between(2, 4); engines > 0; --engines) {
      // Engines of one namespace race for its chunks.
      const Space space{dice.OneIn(3) ? 1 - usual_tenant : usual_tenant, dice.OneIn(3)};
      const Copier copier = dice.OneIn(2) ? Copier{&daemon_->workers()}
                                          : Copier{&gpu, true, dice.Pick<uint64_t>({0, 0, 50})};
      threads.emplace_back([this, space, copier] {
        Engine engine(world_, cache(), space, copier);
        for (uint64_t acts = dice.Between(4, 16); acts > 0; --acts) engine.Act();
      });
    }
    for (uint64_t events = dice.Below(4); events > 0; --events) Meddle();
    for (std::thread& thread : threads) thread.join();
  }

  // What operators and the machine do meanwhile.
  void Meddle() {
    Sleep(absl::Microseconds(dice.Below(15'000)));
    const uint64_t choice = dice.Below(12);
    if (choice < 4) {
      Purge();
    } else if (choice < 7) {
      JumpClock(world_);
    } else if (choice < 11) {
      CheckBounds(cache().Stats());
      if (choice > 7) KillWithin(dice.Pick({10, 300}));
    } else if (!world_.roomy) {
      damaged_a_file_ = true;
      DamageAFile(world_, true);
    }
  }

  void Purge() {
    const Scope scope = Scope::Random();
    Trace("purge: ", scope.Describe());
    const size_t purge = world_.model.BeginPurge(scope);
    const absl::Status status = cache().Purge(scope.Tags(), [] { return false; });
    Trace("the purge ends: ", status.ToString());
    if (!status.ok() && !world_.drives_fail) Violation("a purge failed: ", status.ToString());
    world_.model.EndPurge(purge, status.ok());
    CheckErased(world_);
    if (dice.OneIn(4)) KillWithin(10);
  }

  void CheckBounds(const CacheStats& stats) const {
    for (const TierStats& tier : stats.tiers) {
      const TierState& state = tier.state;
      if (state.pinned_bytes > state.used_bytes || state.used_bytes > state.capacity_bytes) {
        Violation(state.name, " is out of bounds");
      }
      if (tier.checksum_failures > 0 && !world_.model.damaged()) {
        Violation(state.name, " has found damage that nothing but the daemon can have done");
      }
    }
  }

  // With the engines gone, everything returns to zero.
  void Settle() {
    cache().Drain([] { return false; });
    CacheStats stats = cache().Stats();
    for (absl::Duration pause = absl::Milliseconds(1); !Quiet(stats); pause *= 2) {
      if (pause > kTimeToSettle) Violation("leases, transfers or pins are left without engines");
      Sleep(pause);
      stats = cache().Stats();
    }
    CheckBounds(stats);
    uint64_t accounted_tokens = stats.hit_tokens;
    for (const auto& [reason, tokens] : stats.missed_tokens) accounted_tokens += tokens;
    if (accounted_tokens != stats.lookup_tokens) Violation("hits and misses do not add up");
    for (const TierStats& tier : stats.tiers) {
      Note(kChecksumFailures, tier.checksum_failures);
      Note(kEvictions, tier.state.evicted_chunks);
      Note(kExpiries, tier.state.expired_chunks);
    }
  }

  static bool Quiet(const CacheStats& stats) {
    return stats.leases == 0 && stats.transfers_in_flight == 0 &&
           std::ranges::all_of(stats.tiers, [](const TierStats& tier) {
             return tier.state.pinned_bytes == 0 && tier.backlog_bytes == 0;
           });
  }

  // Of the tenants whose chunks do not expire.
  std::set<ChunkName> Held() {
    std::set<ChunkName> held;
    for (uint32_t tenant = 0; tenant < kTenants; ++tenant) {
      if (world_.model.ttl[tenant] != absl::InfiniteDuration()) continue;
      for (uint32_t model = 0; model < kModels; ++model) {
        held.merge(Locate(cache(), world_, {tenant, model}));
      }
    }
    return held;
  }

  void CheckKept(const std::set<ChunkName>& expected) {
    if (!std::ranges::includes(Held(), expected)) Violation("a restart has lost a drained chunk");
    Note(kPromisedChunks, expected.size());
  }

  void Stop() {
    Trace("stopping");
    daemon_ = nullptr;
  }

  World& world_;
  std::optional<std::set<ChunkName>>& held_;
  std::unique_ptr<Daemon> daemon_;
  bool damaged_a_file_ = false;
};

// Whether any tier has shrunk.
bool ChooseSizes(World& world) {
  const auto resize = [](uint64_t& pages, uint64_t to) { return std::exchange(pages, to) > to; };
  bool shrunk = resize(world.pool_pages, dice.Between(4, dice.Pick({16, 40, 100})));
  for (Disk& disk : world.disks) {
    const bool roomy = world.roomy && &disk == &world.disks.front();
    shrunk |= resize(disk.pages, roomy ? kRoomyPages + dice.Below(8) : dice.Between(6, 48));
  }
  return shrunk;
}

World NewWorld() {
  World world{.policy = dice.Pick({Policy::kAdaptive, Policy::kArc, Policy::kLru})};
  world.groups[0] = {{dice.Pick<uint64_t>({4096, 5120, 8192})}};
  world.groups[1] = {{4096}};
  if (dice.OneIn(2)) world.groups[1].push_back({12288, dice.Pick<uint32_t>({1, 2})});
  world.disks.resize(dice.Pick({0, 1, 1, 1, 1, 1, 1, 2}));
  int drives = 0;
  for (Disk& disk : world.disks) {
    disk.folders.resize(dice.OneIn(6) ? 2 : 1);
    for (std::string& folder : disk.folders) folder = absl::StrCat(kDrives, "/", drives++);
  }
  world.roomy = !world.disks.empty() && dice.OneIn(4);
  if (!world.roomy) {
    world.share = dice.Pick({1.0, 1.0, 0.6});
    for (absl::Duration& ttl : world.model.ttl) {
      if (dice.OneIn(4)) ttl = absl::Seconds(dice.Pick({2, 60}));
    }
  }
  ChooseSizes(world);
  return world;
}

// Whether all that the last run held must still be there.
bool MeddleWhileDown(World& world, bool& shrunk) {
  bool kept = true;
  if (dice.OneIn(world.roomy ? 10 : 3)) {
    Trace("power loss");
    Note(kPowerLosses);
    world.model.NoteDamage();
    for (const Disk& disk : world.disks) std::ranges::for_each(disk.folders, LosePower);
    std::filesystem::remove_all(kPoolFolder);
    CheckErased(world);
    kept = false;
  } else if (dice.OneIn(5)) {
    Trace("the pool is emptied");
    std::filesystem::remove_all(kPoolFolder);
    kept = false;
  }
  if (!world.roomy && dice.OneIn(8)) {
    DamageAFile(world, false);
    kept = false;
  }
  if (dice.OneIn(4)) JumpClock(world);
  shrunk = dice.OneIn(4) && ChooseSizes(world);
  return kept && !shrunk;
}

}  // namespace

void PlayWorld() {
  World world = NewWorld();
  std::optional<std::set<ChunkName>> held;
  bool shrunk = false;
  for (uint64_t runs = dice.Between(2, 4); runs > 0; --runs) {
    world.latest_lease = {};
    world.suspensions = 0;
    world.drives_fail = !world.disks.empty() && dice.OneIn(world.roomy ? 12 : 4);
    if (world.drives_fail) world.model.NoteDamage();
    SetDriveFaults(world.drives_fail ? DriveFaults{dice.Pick<uint64_t>({0, 8, 40}),
                                                   dice.Pick<uint64_t>({0, 0, 60})}
                                     : DriveFaults{});
    Trace("start: pool of ", world.pool_pages, " pages, ", world.disks.size(), " disks",
          world.roomy ? ", roomy" : "", world.drives_fail ? ", failing" : "");
    Run& run = *new Run(world, held);  // A killed one is never destroyed.
    const Pace pace{.switch_odds = dice.Pick<uint64_t>({3, 10, 50}),
                    .stall_odds = dice.Pick<uint64_t>({0, 10, 100}),
                    .fatal_step = dice.OneIn(8) ? dice.Below(300) : UINT64_MAX};
    if (!JoinProcess(StartProcess(0, pace, [&run] { run.Play(); }))) {
      Trace("killed");
      Note(kKills);
    }
    world.model.NoteEndOfProcess();
    // Shrinking overwrites the chunks that it drops, and then writes the table anew.
    if (shrunk && !run.started) world.model.NoteDamage();
    if (!MeddleWhileDown(world, shrunk)) held.reset();
  }
}

}  // namespace kvloft::simulation
