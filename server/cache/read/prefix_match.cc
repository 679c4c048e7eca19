#include "server/cache/read/prefix_match.h"

#include <algorithm>
#include <numeric>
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
  Search(const TierStack& tiers, const Chain& chain, uint32_t start, std::vector<FoundChunk> head)
      : tiers_(tiers),
        ids_(chain.ids()),
        begin_(chain.Index(start, 0)),
        end_(begin_ + head.size()),
        chunks_(std::move(head)),
        below_pool_(std::ranges::count(chunks_, kPoolLevel, &FoundChunk::level) <
                    std::ssize(chunks_)) {}

  // Returns the leading run: all chunks up to the first that no tier holds. Call it before Holds.
  absl::Span<const FoundChunk> Run() {
    while (end_ < ids_.size() && chunks_.size() == end_ - begin_) Extend();
    const auto in_run = [this](const FoundChunk& found) {
      return found.index - begin_ == static_cast<size_t>(&found - chunks_.data());
    };
    run_ = passed_ = std::ranges::partition_point(chunks_, in_run) - chunks_.begin();
    return absl::MakeConstSpan(chunks_).first(run_);
  }

  // Whether a tier holds it. After the leading run, call it for every index in order.
  bool Holds(size_t index) {
    if (index < begin_ + run_) return true;
    if (index == end_) Extend();
    const bool held = passed_ < chunks_.size() && chunks_[passed_].index == index;
    passed_ += held ? 1 : 0;
    return held;
  }

  // False if the pool has every chunk that it has found.
  bool below_pool() const { return below_pool_; }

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
    for (Pin& pin : tiers_.pool().arena().TryPinAll(ids)) {
      lacks = lacks || !pin;
      FoundChunk& found = chunks_.emplace_back();
      found.index = end_++;
      found.pin = std::move(pin);
    }
    if (!lacks) return;
    for (Level level = 1; level < tiers_.end_level(); ++level) {
      if (tiers_.guard(level).readable()) PinAt(level, absl::MakeSpan(chunks_).subspan(first));
    }
    chunks_.erase(std::remove_if(chunks_.begin() + first, chunks_.end(), IsMissing), chunks_.end());
  }

  void PinAt(Level level, absl::Span<FoundChunk> chunks) {
    std::vector<ChunkId> ids;
    ids.reserve(chunks.size());
    for (const FoundChunk& found : chunks) {
      if (IsMissing(found)) ids.push_back(ids_[found.index]);
    }
    if (ids.empty()) return;
    std::vector<std::unique_ptr<TierPin>> tier_pins = tiers_.tier(level).TryPinAll(ids);
    auto tier_pin = tier_pins.begin();
    for (FoundChunk& found : chunks) {
      if (!IsMissing(found)) continue;
      found.level = level;
      found.tier_pin = std::move(*tier_pin++);
      below_pool_ = below_pool_ || found.tier_pin != nullptr;
    }
  }

  static bool IsMissing(const FoundChunk& found) { return !found.pin && found.tier_pin == nullptr; }

  const TierStack& tiers_;
  const absl::Span<const ChunkId> ids_;
  const size_t begin_;
  size_t end_;  // One past the last index in the chain that has been searched for.
  std::vector<FoundChunk> chunks_;
  bool below_pool_;
  size_t run_ = 0;     // The length of the leading run.
  size_t passed_ = 0;  // The next of `chunks_` that Holds compares with.
};

// How many of its last chunks a group needs at a boundary that is so far from the start.
uint32_t Needed(const GroupSpec& group, uint32_t distance) {
  return group.window_chunks == 0 ? distance : std::min(group.window_chunks, distance);
}

bool HasWindow(const GroupSpec& group) { return group.window_chunks > 0; }

// The boundaries at which every group has what it needs.
struct Boundaries {
  std::vector<uint32_t> After(uint32_t start) const {
    std::vector<uint32_t> all(run_end - start);
    std::iota(all.begin(), all.end(), start + 1);
    all.insert(all.end(), later.begin(), later.end());
    return all;
  }

  uint32_t run_end = 0;  // Every one up to this is among them.
  std::vector<uint32_t> later;
};

Hit FindHeld(Search search, const Chain& chain, uint32_t start, Boundaries& boundaries) {
  const absl::Span<const GroupSpec> groups = chain.space().spec().groups;
  const bool has_unwindowed = !std::ranges::all_of(groups, HasWindow);
  const uint32_t run_end = boundaries.run_end = start + search.Run().size() / groups.size();
  Hit hit{.partial_end = run_end, .reach = run_end};
  std::vector<uint32_t> held_in_a_row(groups.size(), run_end - start);
  size_t index = chain.Index(run_end, 0);
  bool may_grow = true;
  for (uint32_t end = run_end + 1; may_grow && end <= chain.positions(); ++end) {
    bool complete = true;
    for (size_t group = 0; group < groups.size(); ++group) {
      if (search.Holds(index++)) {
        hit.partial_end = end;
        ++held_in_a_row[group];
      } else {
        held_in_a_row[group] = 0;
        may_grow = may_grow && HasWindow(groups[group]);
      }
      complete = complete && held_in_a_row[group] >= Needed(groups[group], end - start);
    }
    if (complete) boundaries.later.push_back(end);
    if (complete || (may_grow && has_unwindowed)) hit.reach = end;
  }
  hit.end = hit.held_end = boundaries.later.empty() ? run_end : boundaries.later.back();
  hit.below_pool = search.below_pool();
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

// Null unless the first tier that has the chunk can really pin it, which a peer cannot.
std::unique_ptr<TierPin> PinBelowPool(const TierStack& tiers, const ChunkId& id) {
  for (Level level = 1; level < tiers.end_level(); ++level) {
    if (!tiers.guard(level).readable()) continue;
    if (std::unique_ptr<TierPin> tier_pin = tiers.tier(level).TryPin(id)) {
      return tiers.traits(level).can_pin ? std::move(tier_pin) : nullptr;
    }
  }
  return nullptr;
}

// A hit that has to stream through the pool must not pin the room that it needs there.
void LeaveRoomToStream(const TierStack& tiers, const Chain& chain, Hit& hit) {
  uint64_t size_bytes = 0;
  bool reads = false;  // What was found below the pool may all have been dropped since.
  for (const FoundChunk& found : hit.chunks) {
    size_bytes += chain.At(found.index).size_bytes;
    reads = reads || found.level != kPoolLevel;
  }
  hit.streams = reads && size_bytes > tiers.pool().memory().size() / 2;
  if (!hit.streams) return;
  for (FoundChunk& found : hit.chunks) {
    if (!found.pin) continue;
    found.tier_pin = PinBelowPool(tiers, chain.ids()[found.index]);
    if (found.tier_pin != nullptr) found.pin = {};
  }
}

}  // namespace

std::vector<FoundChunk> FindHeadBeforePeers(const TierStack& tiers, const Chain& chain,
                                            uint32_t start) {
  const Level peers = tiers.FirstLevelWithoutIndex();
  Search search(tiers, chain, start, {});
  const absl::Span<const FoundChunk> run = search.Run();
  const size_t own =
      std::ranges::find_if(run, [peers](const FoundChunk& found) { return found.level >= peers; }) -
      run.begin();
  return std::move(search).TakeBefore(chain.Index(start, 0) + own);
}

Hit FindHit(const TierStack& tiers, ReadCostModel& read_costs, const Chain& chain, uint32_t start,
            const std::optional<PrefillCost>& prefill, std::vector<FoundChunk> head) {
  Boundaries boundaries;
  Hit hit = FindHeld(Search(tiers, chain, start, std::move(head)), chain, start, boundaries);
  if (prefill && hit.below_pool) {
    read_costs.Shorten(chain, start, boundaries.After(start), *prefill, hit);
  }
  if (hit.reach == hit.held_end)
    hit.reach = hit.end;  // Only a gap in some group makes the reach longer than the hit.
  DropUnneeded(chain, start, hit);
  if (hit.below_pool) LeaveRoomToStream(tiers, chain, hit);
  return hit;
}

HitSources SourcesOf(const TierStack& tiers, const Chain& chain, uint32_t start, const Hit& hit) {
  HitSources sources{.memory = hit.end - start};
  if (!hit.below_pool) return sources;
  for (auto found = hit.chunks.begin(); found != hit.chunks.end();) {
    const size_t next_position =
        found->index - chain.GroupAt(found->index) + chain.space().groups();
    Level level = kPoolLevel;
    for (; found != hit.chunks.end() && found->index < next_position; ++found) {
      level = std::max(level, found->level);
    }
    if (level == kPoolLevel) continue;
    --sources.memory;
    switch (tiers.traits(level).source) {
      case HitSource::kDisk:
        ++sources.disk;
        break;
      case HitSource::kShared:
        ++sources.shared;
        break;
      case HitSource::kPeer:
        ++sources.peer;
        break;
    }
  }
  return sources;
}

}  // namespace kvloft
