#include "server/cache/hit.h"

#include <algorithm>
#include <optional>

namespace kvloft {
namespace {

bool HoldBelowPool(Hierarchy& hierarchy, const ChunkId& id, FoundChunk& found) {
  for (found.level = 1; found.level < hierarchy.end_level(); ++found.level) {
    if (!hierarchy.guard(found.level).readable()) continue;
    found.hold = hierarchy.tier(found.level).Keep(id);
    if (found.hold != nullptr) return true;
  }
  return false;
}

std::optional<FoundChunk> Find(Hierarchy& hierarchy, const Chain& chain, size_t index) {
  FoundChunk found{.index = index, .pin = hierarchy.pool.arena().Keep(chain.ids()[index])};
  if (found.pin || HoldBelowPool(hierarchy, chain.ids()[index], found)) return found;
  return std::nullopt;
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
    if (FoundChunk below; found.pin && HoldBelowPool(hierarchy, chain.ids()[found.index], below) &&
                          hierarchy.reach(below.level) != Reach::kPeers) {
      found.hold = std::move(below.hold);
      found.pin = {};
    }
  }
}

}  // namespace

Hit FindHit(Hierarchy& hierarchy, const Chain& chain, uint32_t start,
            const std::optional<PrefillCost>& prefill) {
  const std::vector<GroupSpec>& groups = chain.space().spec().groups;
  const auto needed = [&](uint32_t group, uint32_t end) {
    const uint32_t window = groups[group].window_chunks;
    return window == 0 ? end - start : std::min(window, end - start);
  };
  Hit hit{.partial_end = start, .reach = start};
  const bool has_unwindowed =
      std::ranges::any_of(groups, [](const GroupSpec& group) { return group.window_chunks == 0; });
  std::vector<uint32_t> held_in_a_row(groups.size());
  std::vector<uint32_t> boundaries;
  bool may_grow = true;
  for (uint32_t end = start + 1; may_grow && chain.Index(end, 0) <= chain.ids().size(); ++end) {
    bool complete = true;
    for (uint32_t group = 0; group < groups.size(); ++group) {
      if (std::optional<FoundChunk> found = Find(hierarchy, chain, chain.Index(end - 1, group))) {
        hit.chunks.push_back(*std::move(found));
        hit.partial_end = end;
        ++held_in_a_row[group];
      } else {
        held_in_a_row[group] = 0;
        may_grow = may_grow && groups[group].window_chunks > 0;
      }
      complete = complete && held_in_a_row[group] >= needed(group, end);
    }
    if (complete) boundaries.push_back(end);
    if (complete || (may_grow && has_unwindowed)) hit.reach = end;
  }
  hit.end = hit.held_end = boundaries.empty() ? start : boundaries.back();
  if (prefill) hierarchy.read_costs.Shorten(chain, start, boundaries, *prefill, hit);
  if (hit.reach == hit.held_end) hit.reach = hit.end;  // No prompt forks there.
  std::erase_if(hit.chunks, [&](const FoundChunk& found) {
    const uint32_t position = chain.At(found.index).position;
    return position >= hit.end || hit.end - position > needed(chain.GroupAt(found.index), hit.end);
  });
  LeaveRoomToStream(hierarchy, chain, hit.chunks);
  return hit;
}

}  // namespace kvloft
