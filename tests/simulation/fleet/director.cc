#include "tests/simulation/fleet/director.h"

#include <algorithm>
#include <filesystem>
#include <functional>

#include "server/tiers/fs/fs_type.h"
#include "server/tiers/shared/shared_tier.h"
#include "tests/simulation/fleet/client.h"
#include "tests/simulation/fleet/peers.h"
#include "tests/simulation/machine/dice.h"
#include "tests/simulation/machine/mounts.h"
#include "tests/simulation/machine/report.h"
#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

// All prompts together, and the stores and promotions under way beside them.
constexpr uint64_t kPagesForAll = Fleet::kMostPrompts * Prompt::kMostChunks + 16;
constexpr absl::Duration kPollInterval = absl::Milliseconds(60);
// News passes through every daemon and the shared tier in this time, if no thread stalls.
constexpr absl::Duration kCalmTime = absl::Milliseconds(500);
// A daemon makes its pool's files again this long after it has missed them.
constexpr absl::Duration kRenewalTime = absl::Milliseconds(600);
// No breaker stays open, and no scrub waits to be tried again, for longer.
constexpr absl::Duration kRetryTime = absl::Seconds(5);

void Drain(Client& /*client*/, const Node& node) {
  node.daemon->cache().Drain([] { return false; });
}

class Director {
 public:
  void Play() {
    Furnish();
    if (dice.OneIn(4)) BeginWithStranger(AnyNode());
    for (Node& node : fleet_.nodes) {
      if (!node.up() && !dice.OneIn(5)) Start(node);
    }
    if (dice.OneIn(4)) BeginWithClockAhead(AnyNode());
    // Each seed has much of some kinds of event and none of others, which makes for long stories.
    std::vector<void (Director::*)(Node&)> events = {&Director::Restart};
    for (const auto event : {&Director::Restart, &Director::Purge, &Director::Purge,
                             &Director::Partition, &Director::SetClock, &Director::Retire}) {
      events.insert(events.end(), dice.Below(3), event);
    }
    if (dice.OneIn(4)) events.push_back(&Director::DamagePool);
    if (dice.OneIn(4)) events.push_back(&Director::DeletePool);
    for (uint64_t scenes = dice.Between(4, 12); scenes > 0; --scenes) {
      StartClients();
      Sleep(absl::Microseconds(dice.Below(dice.Pick({500, 10'000}))));
      std::invoke(events[dice.Below(events.size())], this, AnyNode());
      JoinClients();
      if (scenes == 1 || dice.OneIn(3)) Calm();
    }
  }

 private:
  Node& AnyNode() { return fleet_.nodes[dice.Below(kNodes)]; }

  void Furnish() {
    fleet_.policy = dice.Pick({Policy::kAdaptive, Policy::kArc, Policy::kLru});
    fleet_.small_shared_tier = dice.OneIn(8);
    for (absl::Duration& ttl : fleet_.ttl) {
      ttl = dice.OneIn(2) ? absl::Seconds(dice.Pick({60, 600})) : absl::InfiniteDuration();
    }
    for (size_t index = 0; index < kNodes; ++index) {
      Node& node = fleet_.nodes[index] = {.index = index, .small_pool = dice.OneIn(6)};
      for (int drive = dice.Pick({0, 1, 1, 2}); drive > 0; --drive) {
        AddDrive(node, kDrivePlaces[drive - 1]);
      }
      node.one_disk_tier = dice.OneIn(2);
      ChooseCompany(node);
    }
  }

  // The node is purged while it is alone, and joins the others when they have stored something.
  void BeginWithStranger(Node& stranger) {
    stranger.configured.reset(kSharedTier);
    stranger.peers.reset();
    for (Node& node : fleet_.nodes) {
      node.peers.reset(stranger.index);
      Start(node);
    }
    StartClients();
    if (stranger.up()) Purge(stranger);
    JoinClients();
    Calm();
    if (stranger.up()) Stop(stranger);
    while (!stranger.configured[kSharedTier] && stranger.peers.none()) ChooseCompany(stranger);
  }

  // For a moment only, so that all that follows must be as if it had never been.
  void BeginWithClockAhead(Node& node) {
    world_.promises.NoteWrongClock();
    SetClockError(node, kMostClockError);
    Sleep(2 * Cache::kTickInterval);
    SetClockError(node, absl::ZeroDuration());
  }

  static void AddDrive(Node& node, PlaceName drive) {
    Mount(node.LocationOf(drive));
    node.owned.set(drive);
    node.configured.set(drive);
    node.unmounted.reset(drive);
  }

  static void ChooseCompany(Node& node) {
    node.configured[kSharedTier] = dice.OneIn(2);
    node.peers = dice.OneIn(3) ? Nodes(dice.Roll()).reset(node.index) : Nodes();
  }

  DaemonSettings SettingsOf(const Node& node) {
    static const TierType shared_type = FsType();
    const uint64_t pool_pages = node.small_pool ? dice.Between(6, 12) : kPagesForAll;
    DaemonSettings settings{
        .pool = {node.LocationOf(kPool), pool_pages * kPageBytes, fleet_.policy},
        .retention = RetentionOf(fleet_.ttl, 1)};
    for (const auto& [name, places] : TiersOf(node)) {
      std::vector<std::string> folders;
      for (const PlaceName drive : kDrivePlaces) {
        if (places[drive]) folders.push_back(node.LocationOf(drive));
      }
      if (!folders.empty()) settings.AddDisk(folders, kPagesForAll, /*admit_all=*/true);
    }
    if (node.configured[kSharedTier]) {
      settings.AddTier({.type = &shared_type,
                        .name = "shared",
                        .size_bytes = fleet_.small_shared_tier ? 64 * kKiB : 2 * kMiB,
                        .timeout = absl::Seconds(1),
                        .admit_all = true,
                        .values = {{"url", {kSharedLocation}}}},
                       [this, &node](const TierConfig& config) {
                         return OpenSharedTier(world_.bucket.ConnectFrom(node), config,
                                               kSharedLocation, kPollInterval);
                       });
    }
    if (node.peers.any()) {
      settings.AddTier({.name = kPeersName, .read_only = true},
                       [this, &node](const TierConfig&) { return OpenPeers(fleet_, node); });
    }
    return settings;
  }

  void Start(Node& node) {
    Trace("node ", node.index, " starts with places ", node.configured.to_string(), ", unmounted ",
          node.unmounted.to_string(), ", peers ", node.peers.to_string(),
          node.small_pool ? ", a small pool" : "");
    world_.promises.NoteStarting(node);
    const bool was_torn = world_.bucket.Torn();
    const Pace pace{.switch_odds = dice.Pick<uint64_t>({3, 10, 50}),
                    .stall_odds = dice.Pick<uint64_t>({0, 0, 30, 100})};
    node.process = StartProcess(node.index, pace, [this, &node] {
      node.daemon = Must(Daemon::Start(SettingsOf(node))).release();
      node.serving = true;
    });
    if (dice.OneIn(12)) return Kill(node, 500);
    while (!node.serving) Sleep(absl::Milliseconds(1));
    node.clock_right_from = Uptime();
    // It does not use a shared tier whose only ledger is half written, for the grace period.
    const bool doubts = node.configured[kSharedTier] && (was_torn || world_.bucket.Torn());
    fleet_.disturbed = fleet_.disturbed || doubts;
    world_.bans.NoteStart(node, doubts ? node.reachable().reset(kSharedTier) : node.reachable());
    JoinThread(Visit(node, [](Client& client, const Node& node) {
      client.CheckHoldings(node.present().reset(kSharedTier));
    }));
  }

  ThreadId Visit(Node& node, std::function<void(Client&, const Node&)> errand) {
    return node.calls.emplace_back(StartThread(
        [this, &node, errand = std::move(errand)] {
          Client client(world_, node);
          errand(client, node);
        },
        node.process));
  }

  void StartClients() {
    for (Node& node : fleet_.nodes) {
      if (!node.up() || dice.OneIn(3)) continue;
      clients_.push_back(Visit(node, [](Client& client, const Node&) {
        for (uint64_t acts = dice.Between(1, 2); acts > 0; --acts) client.Act();
      }));
    }
  }

  void JoinClients() {
    for (const ThreadId client : std::exchange(clients_, {})) JoinThread(client);
  }

  void Kill(Node& node, uint64_t within_steps) {
    Note(kKills);
    fleet_.disturbed = true;
    KillWithin(within_steps, node.process);
    NoteEnd(node);
  }

  void Stop(Node& node) {
    JoinClients();
    fleet_.disturbed = true;
    node.serving = false;
    StartThread(
        [&node] {
          for (const ThreadId call : node.calls) JoinThread(call);
          delete node.daemon;
          Exit();
        },
        node.process);
    NoteEnd(node);
  }

  void NoteEnd(Node& node) {
    JoinProcess(node.process);
    Trace("node ", node.index, " is down");
    node.serving = false;
    node.calls.clear();
    node.retired.reset();
    world_.promises.NoteInterruption(node);
    CheckMountPoints(node);
  }

  static void CheckMountPoints(const Node& node) {
    for (const PlaceName drive : kDrivePlaces) {
      if (node.unmounted[drive] && !std::filesystem::is_empty(node.LocationOf(drive))) {
        Violation("files were made beneath the mount point ", node.LocationOf(drive));
      }
    }
  }

  void Restart(Node& node) {
    if (node.up()) {
      dice.OneIn(2) ? Kill(node, dice.Pick({10, 100})) : Stop(node);
      if (dice.OneIn(5)) return;
    }
    if (dice.OneIn(10)) {
      Replace(node);
    } else if (dice.OneIn(4)) {
      Reboot(node);
    }
    for (const PlaceName drive : kDrivePlaces) {
      if (node.owned[drive]) MeddleWithDrive(node, drive);
    }
    // A node that remembers no drive cannot tell a bare mount point from a new one.
    node.configured &= ~node.unmounted | world_.bans.Remembered(node);
    if (dice.OneIn(2)) ChooseCompany(node);
    Start(node);
  }

  void Lose(Node& node, PlaceName place) {
    Trace("node ", node.index, " loses place ", place);
    Note(kLostPlaces);
    world_.bans.NoteLoss(node, place);
    world_.promises.NoteLoss(node, Only(place));
    if (place != kPool) return DestroyVolume(node.LocationOf(place));
    std::filesystem::remove_all(node.LocationOf(kPool));
  }

  void Replace(Node& node) {
    for (const PlaceName place : kOwnPlaces) {
      if (!node.owned[place]) continue;
      Lose(node, place);
      if (place != kPool) AddDrive(node, place);
    }
    node.replaced.reset();
    world_.promises.NoteNewNode(node);
  }

  void Reboot(Node& node) {
    Lose(node, kPool);
    if (!dice.OneIn(3)) return;
    Trace("node ", node.index, " loses power");
    Note(kPowerLosses);
    fleet_.damaged = true;
    world_.promises.NoteDamage(node);
    for (const PlaceName drive : kDrivePlaces) {
      if (!node.present()[drive]) continue;
      LosePower(node.LocationOf(drive));
      world_.promises.NoteLoss(node, Only(drive));
    }
  }

  void MeddleWithDrive(Node& node, PlaceName drive) {
    if (!node.present()[drive]) {
      if (!dice.OneIn(3)) AddDrive(node, drive);
    } else if (dice.OneIn(8)) {
      Unmount(node.LocationOf(drive));
      node.unmounted.set(drive);
    } else if (dice.OneIn(8)) {
      node.configured.reset(drive);
    } else if (dice.OneIn(12)) {
      Lose(node, drive);
      node.replaced.set(drive);
      AddDrive(node, drive);
    }
  }

  void Purge(Node& node) {
    if (!node.up()) return Restart(node);
    const ThreadId purge =
        Visit(node, [](Client& client, const Node&) { client.Purge(Scope::Random()); });
    if (dice.OneIn(4)) {
      Sleep(absl::Microseconds(1 + dice.Below(dice.Pick({1000, 10'000}))));
      Node& victim = AnyNode();
      victim.up() && dice.OneIn(2) ? Kill(victim, 30) : Partition(victim);
    }
    JoinThread(purge);
    if (Node& victim = AnyNode(); victim.up() && dice.OneIn(6)) Kill(victim, 10);
    if (!dice.OneIn(3)) return;
    JoinClients();
    Calm();
  }

  // What is retired may still come back.
  void Retire(Node& node) {
    if (!node.up()) return Restart(node);
    for (const PlaceName place : {kFirstDrive, kSecondDrive, kSharedTier}) {
      const Places away = world_.promises.MayRemember(node) & ~node.present();
      if (!away[place] && !node.replaced[place]) continue;
      JoinThread(Visit(node, [place](Client& client, const Node&) { client.Retire(place); }));
      node.retired[place] = away[place];
      // Another drive that is away has not heard of it.
      if ((node.owned & ~node.present()).reset(place).none()) node.replaced.reset(place);
    }
  }

  // Under the running daemon.
  void DeletePool(Node& node) {
    if (!node.up()) return Restart(node);
    fleet_.disturbed = pool_deleted_ = true;
    Lose(node, kPool);
  }

  // Between transfers, since a drive would copy the damage while it writes.
  void DamagePool(Node& node) {
    if (!node.up() || !dice.OneIn(2)) return Restart(node);
    JoinClients();
    JoinThread(Visit(node, Drain));
    Trace("bits flip in the pool of node ", node.index);
    Note(kDamagedPools);
    fleet_.damaged = true;
    world_.promises.NoteDamage(node);
    for (int flips = 0; flips < 16; ++flips) FlipBit(node.LocationOf(kPool) + "/kvloft.data");
  }

  void Partition(Node& chosen) {
    const auto cut = [](const Node& node) { return node.cut_from_shared || node.cut_from_peers; };
    const auto already = std::ranges::find_if(fleet_.nodes, cut);
    Node& node = already != fleet_.nodes.end() && !dice.OneIn(3) ? *already : chosen;
    const uint64_t cuts = cut(node) ? 0 : dice.Pick({1, 2, 3, 3});
    node.cut_from_shared = (cuts & 1) != 0;
    node.cut_from_peers = (cuts & 2) != 0;
    Trace("node ", node.index, node.cut_from_shared ? " is cut from" : " reaches",
          " the shared tier, and", node.cut_from_peers ? " is cut from" : " reaches", " its peers");
    Note(kPartitions, cut(node));
    fleet_.disturbed = true;
    world_.promises.NoteInterruption(node);
  }

  // A clock is wrong for a moment or for some scenes, and then right again.
  void SetClock(Node& chosen) {
    const auto wrong = [](const Node& node) { return node.clock_error != absl::ZeroDuration(); };
    const auto already = std::ranges::find_if(fleet_.nodes, wrong);
    if (already != fleet_.nodes.end()) return SetClockError(*already, absl::ZeroDuration());
    world_.promises.NoteWrongClock();
    SetClockError(chosen, dice.Pick({1, -1}) *
                              dice.Pick({absl::Seconds(20), absl::Seconds(100), kMostClockError}));
    if (dice.OneIn(2)) return;
    Sleep(absl::Milliseconds(dice.Pick({1, 100})));
    SetClockError(chosen, absl::ZeroDuration());
  }

  void SetClockError(Node& node, absl::Duration error) {
    if (error == absl::ZeroDuration()) world_.promises.NoteCorrection(node);
    node.clock_right_from = std::max(node.clock_right_from, node.clock_set_at);
    node.clock_set_at = Uptime();
    Trace("the clock of node ", node.index, " is off by ", absl::FormatDuration(error));
    Note(kClockJumps);
    StepWallClock(error - std::exchange(node.clock_error, error), node.index);
  }

  void OnEveryNode(const std::function<void(Client&, const Node&)>& errand) {
    for (Node& node : fleet_.nodes) {
      if (node.up()) JoinThread(Visit(node, errand));
    }
  }

  void Calm() {
    AllowStalls(false);
    OnEveryNode(Drain);
    if (const bool ages = dice.OneIn(5); ages || fleet_.disturbed) {
      Sleep(kPollInterval);  // For the calls that began before the network changed.
      Suspend(ages ? absl::Seconds(dice.Pick({25, 70})) : kRetryTime);
    }
    Sleep(std::exchange(pool_deleted_, false) ? kRenewalTime + kCalmTime : kCalmTime);
    Trace("calm");
    fleet_.disturbed = false;
    world_.stores_before_calm = world_.bans.stores();
    world_.bans.NoteCalm();
    world_.promises.NoteCalm();
    OnEveryNode([](Client& client, const Node& node) { client.CheckHoldings(node.reachable()); });
    world_.promises.NoteCalm();
    OnEveryNode([](Client& client, const Node&) { client.CheckLookups(); });
    std::ranges::for_each(fleet_.nodes, CheckMountPoints);
    AllowStalls(true);
  }

  FleetWorld world_;
  Fleet& fleet_ = world_.fleet;
  std::vector<ThreadId> clients_;
  bool pool_deleted_ = false;  // Since the last calm.
};

}  // namespace

void PlayFleet() {
  Note(kFleets);
  Director().Play();
}

}  // namespace kvloft::simulation
