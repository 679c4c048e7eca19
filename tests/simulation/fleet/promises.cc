#include "tests/simulation/fleet/promises.h"

#include <algorithm>

#include "tests/simulation/tally.h"

namespace kvloft::simulation {
namespace {

// A chunk's age counts in whole seconds.
constexpr absl::Duration kAgeRounding = absl::Seconds(1);

}  // namespace

void Promises::NoteStarting(const Node& node) {
  Member& member = members_[node.index];
  member.had |= node.configured;
  member.listed |= node.peers;
  if (node.configured[kSharedTier]) Join(shared_tier_group_, member.group);
  for (const Node& peer : fleet_.nodes) {
    if (node.peers[peer.index] || peer.peers[node.index]) {
      Join(members_[peer.index].group, member.group);
    }
  }
}

void Promises::Join(Group kept, Group joining) {
  if (kept == joining) return;
  Note(kFirstMeetings);
  const auto move = [=](Group& group) { group = group == joining ? kept : group; };
  move(shared_tier_group_);
  for (Member& member : members_) move(member.group);
  for (Store& store : stores_) move(store.group);
  for (Purge& purge : purges_) move(purge.group);
}

void Promises::NoteInterruption(const Node& node) {
  std::erase_if(promises_, [&](const Promise& promise) {
    return promise.node == node.index && promise.provisional;
  });
}

void Promises::NoteCalm() {
  for (Promise& promise : promises_) promise.provisional = false;
  for (size_t purge = 0; purge < purges_.size(); ++purge) {
    if (!purges_[purge].in_doubt || !Connected(purges_[purge].group)) continue;
    for (Store& store : stores_) {
      for (size_t holder = 0; holder < kHolders; ++holder) {
        if (Threatens(purge, store, holder)) store.forfeit.set(holder);
      }
    }
    purges_[purge].in_doubt = false;
  }
}

bool Promises::ReachesAllThatItHad(const Node& node) const {
  const Member& member = members_[node.index];
  return node.up() && ((member.had | node.owned) & ~node.reachable()).none() &&
         std::ranges::all_of(fleet_.nodes, [&](const Node& peer) {
           return !member.listed[peer.index] || fleet_.Reaches(node, peer);
         });
}

bool Promises::Connected(Group group) const {
  const auto linked = [&](const Node& a, const Node& b) {
    return a.peers[b.index] || b.peers[a.index] || (a.configured & b.configured)[kSharedTier];
  };
  std::vector<const Node*> nodes;
  size_t links = 0;
  bool with_shared_tier = false;
  for (const Node& node : fleet_.nodes) {
    if (members_[node.index].group != group) continue;
    if (!ReachesAllThatItHad(node)) return false;
    links += std::ranges::count_if(nodes, [&](const Node* other) { return linked(node, *other); });
    nodes.push_back(&node);
    with_shared_tier = with_shared_tier || node.configured[kSharedTier];
  }
  static_assert(kNodes <= 3, "more nodes may have as many links and still be apart");
  return links + 1 >= nodes.size() && with_shared_tier == (shared_tier_group_ == group);
}

void Promises::NoteLoss(const Node& node, Places places) {
  for (Store& store : stores_) store.known[node.index].reset();
  std::erase_if(promises_, [&](const Promise& promise) {
    return promise.node == node.index && (promise.places & places).any();
  });
}

void Promises::NoteDamage(const Node& node) {
  NoteLoss(node, Only(kPool));
  for (size_t version = 0; version < stores_.size(); ++version) suspects_.set(version);
}

void Promises::NoteFailedRead(const Prompt& prompt) {
  std::erase_if(promises_, [&](const Promise& promise) { return promise.prompt == prompt.index; });
  suspects_ |= bans_.VersionsOf(prompt);
}

void Promises::NoteNewNode(const Node& node) {
  Member& member = members_[node.index];
  // A purge that is pending for a peer's address applies to whoever answers there next.
  const bool awaited = std::ranges::any_of(
      purges_, [&](const Purge& purge) { return purge.in_doubt && purge.group == member.group; });
  member = {.group = awaited ? member.group : ++last_group_};
}

void Promises::NoteRetirement(const Node& node, PlaceName place) {
  // A drive that is away has not heard of it.
  const Places away = (node.owned & ~node.present()).reset(place);
  if (away.none()) members_[node.index].had.reset(place);
}

void Promises::NoteWrongClock() {
  a_clock_was_wrong_ = true;
  for (Store& store : stores_) {
    if (fleet_.ttl[store.space.tenant] != absl::InfiniteDuration()) store.forfeit.set();
  }
}

void Promises::NoteCorrection(const Node& node) {
  const absl::Duration error = node.clock_error;
  if (error < absl::ZeroDuration()) return;
  leads_.push_back({node.clock_set_at + error, Uptime() + error, error});
}

void Promises::RecordStore(const Node& node, const Prompt& prompt) {
  Store& store = stores_.emplace_back(Store{.space = prompt.space,
                                            .group = members_[node.index].group,
                                            .began = Uptime(),
                                            .after_wrong_clock = a_clock_was_wrong_});
  for (const Node& holder : fleet_.nodes) {
    if (holder.up()) store.known[holder.index] = bans_.KnownTo(node) & bans_.KnownTo(holder);
  }
  store.known.back() = bans_.KnownTo(node) & bans_.KnownToSharedTier();
  // A stamp cannot say at which of two showings of its second it was made. After a short step back,
  // a daemon takes the earlier one.
  const absl::Duration ttl = fleet_.ttl[prompt.space.tenant];
  for (const Lead& lead : leads_) {
    const bool repeated =
        Uptime() > lead.first - 2 * kAgeRounding && Uptime() < lead.last + 2 * kAgeRounding;
    if (repeated && lead.error <= ttl / 2) store.began -= lead.error;
  }
  const auto wrong = [](const Node& any) { return any.clock_error != absl::ZeroDuration(); };
  if (std::ranges::any_of(fleet_.nodes, wrong)) NoteWrongClock();
}

void Promises::NotePurge(const Node& node, const Scope& scope) {
  purges_.push_back({scope, members_[node.index].group});
}

bool Promises::Threatens(size_t purge, const Store& store, size_t holder) const {
  const Purge& threat = purges_[purge];
  return threat.in_doubt && threat.group == store.group && threat.scope.Covers(store.space) &&
         !store.known[holder][purge];
}

bool Promises::Safe(const Node& node, Places places, const Versions& versions) const {
  const size_t holder = places[kSharedTier] ? kNodes : node.index;
  for (size_t version = 0; version < stores_.size(); ++version) {
    if (!versions[version]) continue;
    const Store& store = stores_[version];
    if (store.forfeit[holder]) return false;
    if (Uptime() - store.began + kAgeRounding >= fleet_.ttl[store.space.tenant]) return false;
    for (size_t purge = 0; purge < purges_.size(); ++purge) {
      if (Threatens(purge, store, holder)) return false;
    }
  }
  return true;
}

void Promises::Add(const Node& node, Places places, const Prompt& prompt,
                   const Versions& versions) {
  const bool evicts =
      (places[kPool] && node.small_pool) || (places[kSharedTier] && fleet_.small_shared_tier);
  // A daemon that was cut off in mid-write deletes its pack when it is back, whole or not.
  const bool unsettled =
      places[kSharedTier] && std::ranges::any_of(fleet_.nodes, [](const Node& any) {
        return any.up() && any.configured[kSharedTier] && any.cut_from_shared;
      });
  if (evicts || unsettled || (versions & suspects_).any() || !Safe(node, places, versions)) return;
  promises_.push_back({node.index, places, prompt.index, versions});
}

bool Promises::Owed(const Node& node, Places places, const Prompt& prompt) const {
  const auto promise = std::ranges::find_if(promises_, [&](const Promise& each) {
    const bool its_own = each.node == node.index || (each.places[kSharedTier] && !each.provisional);
    return each.prompt == prompt.index && its_own && (each.places & ~places).none() &&
           Safe(node, each.places, each.versions);
  });
  if (promise == promises_.end()) return false;
  Count(node, promise->versions);
  return true;
}

void Promises::Count(const Node& node, const Versions& versions) const {
  Note(kPromisedChunks);
  for (size_t version = 0; version < stores_.size(); ++version) {
    if (!versions[version]) continue;
    const Store& store = stores_[version];
    if (store.after_wrong_clock && fleet_.ttl[store.space.tenant] != absl::InfiniteDuration()) {
      Note(kPromptsAfterWrongClocks);
    }
    for (size_t purge = 0; purge < purges_.size(); ++purge) {
      const Purge& past = purges_[purge];
      const bool of_stranger = past.group == store.group && !store.known[node.index][purge];
      if (of_stranger && past.scope.Covers(store.space)) Note(kSparedPrompts);
    }
  }
}

}  // namespace kvloft::simulation
