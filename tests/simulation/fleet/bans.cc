#include "tests/simulation/fleet/bans.h"

#include <algorithm>

namespace kvloft::simulation {
namespace {

// A daemon notices within a tick that its clock has been set.
constexpr absl::Duration kTimeToNotice = absl::Milliseconds(200);

}  // namespace

Bans::Bans(const Fleet& fleet) : fleet_(fleet), shared_tier_(NewPlace()) {
  for (auto& places : own_places_) std::ranges::generate(places, [this] { return NewPlace(); });
}

void Bans::Memory::LearnPurges(const Memory& other) {
  for (size_t purge = 0; purge < kMostPurges; ++purge) {
    if (other.purges[purge] && (met_at_purge[purge] & other.met_at_purge[purge]).any()) {
      purges.set(purge);
    }
  }
}

void Bans::Memory::Greet(const Memory& other) {
  LearnPurges(other);
  met |= other.met;
}

void Bans::Memory::Adopt(const Memory& place) {
  for (size_t purge = 0; purge < kMostPurges; ++purge) {
    Circle& circle = met_at_purge[purge];
    if (circle.any() && (circle & place.met_at_purge[purge]).none()) continue;
    circle |= place.met_at_purge[purge];
  }
  Greet(place);
  had |= place.had;
}

void Bans::NoteStart(const Node& node, Places read) {
  Memory& daemon = daemons_[node.index] = {.had = read};
  for (const PlaceName place : kOwnPlaces) {
    if (node.present()[place]) daemon.Adopt(own_places_[node.index][place]);
  }
  if (read[kSharedTier] && shared_tier_has_id_) daemon.Greet(shared_tier_);
  for (const Node& peer : fleet_.nodes) {
    if (fleet_.Reaches(node, peer)) daemon.Greet(daemons_[peer.index]);
  }
  WriteDown(node);
  // A peer that is no longer listed is owed nothing.
  for (Purge& purge : purges_) {
    if (purge.node == node.index && (purge.peers & ~node.peers).any()) purge.awaited = false;
  }
}

void Bans::NoteCalm() {
  for (size_t hops = 0; hops < kNodes; ++hops) {
    for (const Node& node : fleet_.nodes) {
      if (node.up()) Exchange(node);
    }
  }
  for (const Node& node : fleet_.nodes) {
    if (!node.up()) continue;
    daemons_[node.index].had |= node.reachable();
    WriteDown(node);
  }
  for (size_t purge = 0; purge < purges_.size(); ++purge) {
    if (purges_[purge].awaited && HasReachedAll(purge)) Deliver(purge);
  }
}

// A shared tier passes on purges, and not who has met it.
void Bans::Exchange(const Node& node) {
  Memory& daemon = daemons_[node.index];
  if (node.reachable()[kSharedTier]) {
    shared_tier_has_id_ = true;
    daemon.Greet(shared_tier_);
    shared_tier_.LearnPurges(daemon);
  }
  for (const Node& peer : fleet_.nodes) {
    if (!fleet_.Reaches(node, peer)) continue;
    daemon.Greet(daemons_[peer.index]);
    daemons_[peer.index].Greet(daemon);
  }
}

void Bans::WriteDown(const Node& node) {
  for (const PlaceName place : kOwnPlaces) {
    if (node.present()[place]) own_places_[node.index][place] = daemons_[node.index];
  }
}

bool Bans::HasReachedAll(size_t purge) const {
  const Purge& pending = purges_[purge];
  const Node& node = fleet_.nodes[pending.node];
  return node.up() && KnownTo(node)[purge] && (pending.places & ~node.reachable()).none() &&
         std::ranges::all_of(fleet_.nodes, [&](const Node& peer) {
           return !pending.peers[peer.index] || fleet_.Reaches(node, peer);
         });
}

void Bans::NoteLoss(const Node& node, PlaceName place) {
  own_places_[node.index][place] = NewPlace();
  // What they held may have moved on, or the purge's daemon may have forgotten where it is owed.
  for (Purge& purge : purges_) {
    if (purge.node == node.index || purge.peers[node.index]) purge.awaited = false;
  }
}

void Bans::NoteRetirement(const Node& node, PlaceName place) {
  daemons_[node.index].had.reset(place);
  for (Memory& memory : own_places_[node.index]) memory.had.reset(place);
  for (Purge& purge : purges_) {
    if (purge.node == node.index) purge.awaited = false;
  }
}

Version Bans::BeginStore(const Node& node, const Prompt& prompt) {
  stores_.push_back({prompt, daemons_[node.index].met, Uptime(), node.clock_error});
  if (node.configured[kSharedTier]) on_shared_tier_ |= VersionsOf(prompt);
  return stores_.size() - 1;
}

void Bans::NoteStoreBegun(const Node& node, Version version) {
  Store& store = stores_[version];
  if (node.clock_set_at >= store.began) store.clock_error = kMostClockError;
  store.stamped_by = Uptime() + std::max(store.clock_error, absl::ZeroDuration());
}

size_t Bans::BeginPurge(const Node& node, const Scope& scope) {
  const size_t number = purges_.size();
  Purge& purge = purges_.emplace_back(
      Purge{.node = node.index, .places = node.configured, .peers = node.peers});
  for (size_t version = 0; version < stores_.size(); ++version) {
    const Store& store = stores_[version];
    purge.earlier[version] =
        store.stamped_by != absl::InfiniteDuration() && scope.Covers(store.prompt.space);
  }
  if (node.configured[kSharedTier]) purge.named = shared_tier_.met;
  for (const Node& peer : fleet_.nodes) {
    if (node.peers[peer.index] && peer.up()) purge.named |= daemons_[peer.index].met;
  }
  const auto note = [number](Memory& memory) { memory.met_at_purge[number] = memory.met; };
  note(shared_tier_);
  std::ranges::for_each(daemons_, note);
  for (auto& places : own_places_) std::ranges::for_each(places, note);
  return number;
}

void Bans::EndPurge(size_t purge, bool succeeded) {
  Tell(fleet_.nodes[purges_[purge].node], purge, {});
  if (succeeded) Deliver(purge);
}

void Bans::Deliver(size_t purge) {
  Purge& delivered = purges_[purge];
  delivered.awaited = false;
  Tell(fleet_.nodes[delivered.node], purge, delivered.named);
  if (delivered.places[kSharedTier]) shared_tier_.purges.set(purge);
  for (const Node& peer : fleet_.nodes) {
    if (delivered.peers[peer.index]) Tell(peer, purge, {});
  }
}

// `circle` counts as met when the purge was made.
void Bans::Tell(const Node& node, size_t purge, const Circle& circle) {
  const auto tell = [&](Memory& memory) {
    memory.purges.set(purge);
    memory.met_at_purge[purge] |= circle;
  };
  tell(daemons_[node.index]);
  for (const PlaceName place : kOwnPlaces) {
    if (node.present()[place]) tell(own_places_[node.index][place]);
  }
}

Versions Bans::Covered(const Memory& memory, size_t purge) const {
  Versions versions = purges_[purge].earlier;
  // A shared tier does not say who has met it. To a daemon that had not heard of it by the purge,
  // it is a stranger, whoever has written to it.
  if ((memory.met_at_purge[purge] & shared_tier_.met).none()) versions &= ~on_shared_tier_;
  for (size_t version = 0; version < stores_.size(); ++version) {
    if ((stores_[version].met & memory.met_at_purge[purge]).none()) versions.reset(version);
  }
  return versions;
}

Versions Bans::ErasedBy(size_t purge) const {
  return Covered(daemons_[purges_[purge].node], purge);
}

Versions Bans::VersionsOf(const Prompt& prompt) const {
  Versions versions;
  for (size_t version = 0; version < stores_.size(); ++version) {
    versions[version] = stores_[version].prompt.index == prompt.index;
  }
  return versions;
}

Places Bans::Remembered(const Node& node) const {
  Places had;
  for (const PlaceName place : kOwnPlaces) {
    if (node.present()[place]) had |= own_places_[node.index][place].had;
  }
  return had;
}

Versions Bans::Purged(const Node& node) const {
  Versions versions;
  for (size_t purge = 0; purge < purges_.size(); ++purge) {
    if (KnownTo(node)[purge]) versions |= Covered(daemons_[node.index], purge);
  }
  return versions;
}

// By how much a clock that is behind may lengthen the store's life. To a daemon, a step back looks
// like the correction of a clock that was ahead. So it can discount the step only for a stamp that
// it has seen the clock show, and after a long step only if the clock does not show that stamp
// again.
absl::Duration Bans::LagOf(const Node& node, const Store& store) const {
  const absl::Duration lag = std::max(-node.clock_error, absl::ZeroDuration());
  const absl::Duration ttl = fleet_.ttl[store.prompt.space.tenant];
  const bool seen = store.clock_error == absl::ZeroDuration() &&
                    store.began > node.clock_right_from + kTimeToNotice &&
                    store.stamped_by < node.clock_set_at - kTimeToNotice;
  const absl::Duration skew = ttl / 10 + absl::Seconds(2);
  const bool shown_again =
      store.stamped_by > node.clock_set_at - lag - skew && store.began < Uptime() - lag + skew;
  return seen && (lag < ttl / 2 || !shown_again) ? absl::ZeroDuration() : lag;
}

Versions Bans::Expired(const Node& node) const {
  Versions versions;
  for (size_t version = 0; version < stores_.size(); ++version) {
    const Store& store = stores_[version];
    versions[version] =
        Uptime() - LagOf(node, store) - store.stamped_by >= fleet_.ttl[store.prompt.space.tenant];
  }
  return versions;
}

}  // namespace kvloft::simulation
