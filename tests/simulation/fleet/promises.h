// The half of the fleet's model that says what must be found. A place that has been seen to hold a
// prompt must go on holding it until there is a cause for its loss.
//
// It errs on the side of causes. Nodes and the shared tier belong to one *group* as soon as their
// settings could let them meet. A purge may cover every copy in its group, unless both the store's
// daemon and the copy's holder knew of it before the store. Until the whole group has been
// connected during a calm, the purge is in doubt: somebody may still learn of it late, so it also
// threatens the groups that join.
#pragma once

#include <array>
#include <vector>

#include "tests/simulation/fleet/bans.h"
#include "tests/simulation/fleet/fleet.h"

namespace kvloft::simulation {

class Promises {
 public:
  Promises(const Fleet& fleet, const Bans& bans) : fleet_(fleet), bans_(bans) {}

  // Before the daemon opens anything.
  void NoteStarting(const Node& node);
  // The daemon has ended, or has been cut off.
  void NoteInterruption(const Node& node);
  void NoteCalm();
  void NoteLoss(const Node& node, Places places);
  // Bits have flipped in the node's pool, or it has lost power.
  void NoteDamage(const Node& node);
  // A read of the prompt may have failed. Its next store then discards the copy, to write another.
  void NoteFailedRead(const Prompt& prompt);
  // The node has lost its pool and all of its drives.
  void NoteNewNode(const Node& node);
  void NoteRetirement(const Node& node, PlaceName place);
  void NoteWrongClock();
  // Before the clock is set right.
  void NoteCorrection(const Node& node);
  // These two follow Bans::BeginStore and Bans::BeginPurge, and number theirs in the same way.
  void RecordStore(const Node& node, const Prompt& prompt);
  void NotePurge(const Node& node, const Scope& scope);

  // Whether there is no cause yet for these places of the node to lose any of them.
  bool Safe(const Node& node, Places places, const Versions& versions) const;
  // One tier of the node, which consists of these places, holds one of the versions of each chunk.
  void Add(const Node& node, Places places, const Prompt& prompt, const Versions& versions);
  // Whether the prompt must be found if the node reaches these places of its own.
  bool Owed(const Node& node, Places places, const Prompt& prompt) const;
  // The places that the node may remember having had.
  Places MayRemember(const Node& node) const { return members_[node.index].had; }

 private:
  using Group = size_t;

  struct Member {
    Group group = 0;
    Places had;
    Nodes listed;  // At any time.
  };
  // Each node is one, and the shared tier is the last.
  static constexpr size_t kHolders = kNodes + 1;
  struct Store {
    Space space;
    Group group = 0;
    // By holder: the purges that both it and the store's daemon knew of before the store.
    std::array<Purges, kHolders> known;
    absl::Duration began;
    bool after_wrong_clock = false;
    std::bitset<kHolders> forfeit;
  };
  struct Purge {
    Scope scope;
    Group group = 0;
    bool in_doubt = true;
  };
  // The times that a clock showed while it was ahead, as uptimes.
  struct Lead {
    absl::Duration first;
    absl::Duration last;
    absl::Duration error;
  };
  struct Promise {
    size_t node = 0;
    Places places;
    uint32_t prompt = 0;
    Versions versions;
    // Until the next calm, its daemon alone may know the purges under which it was stored.
    bool provisional = true;
  };

  void Join(Group kept, Group joining);
  bool Threatens(size_t purge, const Store& store, size_t holder) const;
  bool Connected(Group group) const;
  bool ReachesAllThatItHad(const Node& node) const;
  void Count(const Node& node, const Versions& versions) const;

  const Fleet& fleet_;
  const Bans& bans_;
  std::array<Member, kNodes> members_ = {{{.group = 1}, {.group = 2}, {.group = 3}}};
  Group shared_tier_group_ = 0;
  Group last_group_ = kNodes;
  bool a_clock_was_wrong_ = false;
  std::vector<Store> stores_;  // By version.
  std::vector<Purge> purges_;
  Versions suspects_;  // A tier that lists one may hold a damaged copy.
  std::vector<Lead> leads_;
  std::vector<Promise> promises_;
};

}  // namespace kvloft::simulation
