#include "server/cache/hit.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace kvloft {
namespace {

// The indexes are asked for many chunks at once, but for few at first, so that a miss costs little.
constexpr size_t kFirstSearchedChunks = 16;
constexpr size_t kMostSearchedChunks = 512;

// Collects the chunks of a chain that the tiers hold, head first.
class Search {
 public:
  // `head` has those from `start` on that are known already, with no gap.
  Search(Hierarchy& hierarchy, const Chain& chain, uint32_t start, std::vector<FoundChunk> head)
      : hierarchy_(hierarchy),
        ids_(chain.ids()),
        begin_(chain.Index(start, 0)),
        end_(begin_ + head.size()),
        chunks_(std::move(head)) {}

  // Null if no tier holds it. Ask for each index in turn.
  const FoundChunk* Next(size_t index) {
    if (index == end_) Extend();
    return taken_ < chunks_.size() && chunks_[taken_].index == index ? &chunks_[taken_++] : nullptr;
  }

  // The chunks before this index, which Next has passed.
  std::vector<FoundChunk> TakeBefore(size_t index) && {
    chunks_.erase(std::ranges::lower_bound(chunks_, index, {}, &FoundChunk::index), chunks_.end());
    return std::move(chunks_);
  }

 private:
  void Extend() {
    const absl::Span<const ChunkId> ids =
        ids_.subspan(end_, end_ == begin_ ? kFirstSearchedChunks : kMostSearchedChunks);
    if (end_ > begin_) chunks_.reserve(ids_.size() - begin_);
    const size_t first = chunks_.size();
    bool lacks = false;
    for (Pin& pin : hierarchy_.pool.arena().KeepAll(ids)) {
      lacks = lacks || !pin;
      chunks_.push_back({.index = static_cast<uint32_t>(end_++), .pin = std::move(pin)});
    }
    if (!lacks) return;
    for (Level level = 1; level < hierarchy_.end_level(); ++level) {
      if (hierarchy_.guard(level).readable()) HoldAt(level, absl::MakeSpan(chunks_).subspan(first));
    }
    chunks_.erase(std::remove_if(chunks_.begin() + first, chunks_.end(), Lacked), chunks_.end());
  }

  void HoldAt(Level level, absl::Span<FoundChunk> chunks) const {
    std::vector<ChunkId> ids;
    ids.reserve(chunks.size());
    for (const FoundChunk& found : chunks) {
      if (Lacked(found)) ids.push_back(ids_[found.index]);
    }
    if (ids.empty()) return;
    std::vector<std::unique_ptr<Hold>> holds = hierarchy_.tier(level).KeepAll(ids);
    auto hold = holds.begin();
    for (FoundChunk& found : chunks) {
      if (!Lacked(found)) continue;
      found.level = level;
      found.hold = std::move(*hold++);
    }
  }

  static bool Lacked(const FoundChunk& found) { return !found.pin && found.hold == nullptr; }

  Hierarchy& hierarchy_;
  const absl::Span<const ChunkId> ids_;
  const size_t begin_;
  size_t end_;  // Of what the indexes have been asked for.
  std::vector<FoundChunk> chunks_;
  size_t taken_ = 0;
};

// How many of its last chunks a group needs at a boundary that is so far from the start.
uint32_t Needed(const GroupSpec& group, uint32_t distance) {
  return group.window_chunks == 0 ? distance : std::min(group.window_chunks, distance);
}

bool HasWindow(const GroupSpec& group) { return group.window_chunks > 0; }

// Finds all that is held. `boundaries`, if given, gets each at which every group has what it needs.
Hit FindHeld(Search search, const Chain& chain, uint32_t start, std::vector<uint32_t>* boundaries) {
  const absl::Span<const GroupSpec> groups = chain.space().spec().groups;
  const bool has_unwindowed = !std::ranges::all_of(groups, HasWindow);
  Hit hit{.held_end = start, .partial_end = start, .reach = start};
  std::vector<uint32_t> held_in_a_row(groups.size());
  size_t index = chain.Index(start, 0);
  bool may_grow = true;
  for (uint32_t end = start + 1; may_grow && index < chain.ids().size(); ++end) {
    bool complete = true;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (const FoundChunk* found = search.Next(index++)) {
        hit.partial_end = end;
        hit.below_pool = hit.below_pool || found->level != kPoolLevel;
        ++held_in_a_row[group];
      } else {
        held_in_a_row[group] = 0;
        may_grow = may_grow && HasWindow(groups[group]);
      }
      complete = complete && held_in_a_row[group] >= Needed(groups[group], end - start);
    }
    if (complete) hit.held_end = end;
    if (complete && boundaries != nullptr) boundaries->push_back(end);
    if (complete || (may_grow && has_unwindowed)) hit.reach = end;
  }
  hit.end = hit.held_end;
  hit.chunks = std::move(search).TakeBefore(index);
  return hit;
}

void DropUnneeded(const Chain& chain, uint32_t start, Hit& hit) {
  const std::vector<GroupSpec>& groups = chain.space().spec().groups;
  std::vector<FoundChunk>& chunks = hit.chunks;
  chunks.erase(std::ranges::lower_bound(chunks, chain.Index(hit.end, 0), {}, &FoundChunk::index),
               chunks.end());
  if (std::ranges::none_of(groups, HasWindow)) return;
  std::erase_if(chunks, [&](const FoundChunk& found) {
    return hit.end - chain.At(found.index).position >
           Needed(groups[chain.GroupAt(found.index)], hit.end - start);
  });
}

// Null unless the first tier that holds the chunk keeps it for sure, which a peer does not.
std::unique_ptr<Hold> HoldBelowPool(Hierarchy& hierarchy, const ChunkId& id) {
  for (Level level = 1; level < hierarchy.end_level(); ++level) {
    if (!hierarchy.guard(level).readable()) continue;
    if (std::unique_ptr<Hold> hold = hierarchy.tier(level).Keep(id)) {
      return hierarchy.reach(level) != Reach::kPeers ? std::move(hold) : nullptr;
    }
  }
  return nullptr;
}

// A hit that has to stream through the pool must not pin the room that it needs there.
void LeaveRoomToStream(Hierarchy& hierarchy, const Chain& chain, std::vector<FoundChunk>& chunks) {
  uint64_t size_bytes = 0;
  bool streams = false;
  for (const FoundChunk& found : chunks) {
    size_bytes += chain.At(found.index).size_bytes;
    streams = streams || found.level != kPoolLevel;
  }
  if (!streams || size_bytes <= hierarchy.pool.memory().size() / 2) return;
  for (FoundChunk& found : chunks) {
    if (!found.pin) continue;
    found.hold = HoldBelowPool(hierarchy, chain.ids()[found.index]);
    if (found.hold != nullptr) found.pin = {};
  }
}

}  // namespace

std::vector<FoundChunk> FindHeadBeforePeers(Hierarchy& hierarchy, const Chain& chain,
                                            uint32_t start) {
  const Level peers =
      1 + (std::ranges::find(hierarchy.reaches, Reach::kPeers) - hierarchy.reaches.begin());
  Search search(hierarchy, chain, start, {});
  size_t index = chain.Index(start, 0);
  for (; index < chain.ids().size(); ++index) {
    const FoundChunk* found = search.Next(index);
    if (found == nullptr || found->level >= peers) break;
  }
  return std::move(search).TakeBefore(index);
}

Hit FindHit(Hierarchy& hierarchy, const Chain& chain, uint32_t start,
            const std::optional<PrefillCost>& prefill, std::vector<FoundChunk> head) {
  const bool chooses = prefill && !hierarchy.tiers.empty();
  std::vector<uint32_t> boundaries;
  Hit hit = FindHeld(Search(hierarchy, chain, start, std::move(head)), chain, start,
                     chooses ? &boundaries : nullptr);
  if (chooses && hit.below_pool) {
    hierarchy.read_costs.Shorten(chain, start, boundaries, *prefill, hit);
  }
  if (hit.reach == hit.held_end) hit.reach = hit.end;  // No prompt forks there.
  DropUnneeded(chain, start, hit);
  if (hit.below_pool) LeaveRoomToStream(hierarchy, chain, hit.chunks);
  return hit;
}

}  // namespace kvloft
