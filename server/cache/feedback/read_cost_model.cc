#include "server/cache/feedback/read_cost_model.h"

#include <algorithm>
#include <utility>

namespace kvloft {
namespace {

// Enough to show whether reads queue up. A probe also ends at half a window, or with one chunk.
constexpr size_t kProbeChunks = 8;

// A lease's reads count as queued only for this long. Otherwise an idle lease would make every
// other hit seem too slow until it expired.
constexpr absl::Duration kExpectedFor = absl::Seconds(5);
constexpr absl::Duration kDropInterval = absl::Seconds(1);

// How often a chunk was too slow, as values in the ghost table, which reserves 0 for "absent".
constexpr uint32_t kNever = 1;
constexpr uint32_t kOnce = 2;
constexpr uint32_t kTwice = 3;

// A tier that has shown no limit to its bandwidth is still bounded by how many bytes the promoter
// keeps in flight (Little's law).
ReadSpeed WithinLimit(ReadSpeed speed, uint64_t reading_bytes) {
  if (speed.bandwidth_is_limit || speed.latency == absl::ZeroDuration()) return speed;
  const double most = static_cast<double>(reading_bytes) / absl::ToDoubleSeconds(speed.latency);
  speed.bytes_per_second = std::max(most, speed.bytes_per_second);
  speed.bandwidth_is_limit = true;
  return speed;
}

}  // namespace

ReadCostModel::Queued& ReadCostModel::Source::Enqueue(uint64_t hash, uint32_t size_bytes) {
  const auto [entry, is_new] = queue.For(hash).try_emplace(hash, Queued{size_bytes});
  if (is_new) queued_bytes += size_bytes;
  return entry->second;
}

void ReadCostModel::Source::Dequeue(uint64_t hash, bool was_read) {
  auto& shard = queue.For(hash);
  const auto entry = shard.find(hash);
  if (entry == shard.end()) return;
  Queued& queued = entry->second;
  if (queued.expected > 0) --queued.expected;
  if (!was_read && (queued.expected > 0 || queued.reading)) return;
  queued_bytes -= queued.size_bytes;
  shard.erase(entry);
}

void ReadCostModel::Source::DropIdle(absl::Time now) {
  if (now < next_drop) return;
  next_drop = now + kDropInterval;
  for (auto& shard : queue) {
    absl::erase_if(shard, [&](const auto& entry) {
      const bool idle = !entry.second.reading && now >= entry.second.expected_until;
      if (idle) queued_bytes -= entry.second.size_bytes;
      return idle;
    });
  }
}

ReadSpeed ReadCostModel::Source::Speed(absl::Time now) const {
  ReadSpeed speed = meter.Speed(now);
  speed.queued_bytes = queued_bytes;
  return speed;
}

void ReadCostModel::SetLimits(uint32_t level, const Limits& limits) {
  MutexLock lock(mutex_);
  sources_[level].limits = limits;
}

ReadMeter::Read ReadCostModel::BeginRead(uint32_t level, const ChunkInfo& chunk) {
  MutexLock lock(mutex_);
  sources_[level].Enqueue(StableHash(chunk.id), chunk.size_bytes).reading = true;
  return sources_[level].meter.Begin(chunk.size_bytes, clock_.Now());
}

void ReadCostModel::EndRead(uint32_t level, const ChunkId& id, const ReadMeter::Read& read,
                            bool delivered) {
  MutexLock lock(mutex_);
  sources_[level].Dequeue(StableHash(id), true);
  sources_[level].meter.End(read, delivered, clock_.Now());
}

void ReadCostModel::Shorten(const Chain& chain, uint32_t start,
                            absl::Span<const uint32_t> boundaries, const PrefillCost& prefill,
                            Hit& hit) {
  const NamespaceSpec& spec = chain.space().spec();
  std::vector<ChunkToRead> chunks;
  chunks.reserve(hit.chunks.size());
  std::vector<TierToRead> tiers;
  const absl::Span<const uint64_t> hashes = chain.hashes();
  MutexLock lock(mutex_);
  for (Source& source : sources_) source.DropIdle(clock_.Now());
  for (const FoundChunk& found : hit.chunks) {
    if (found.level == kPoolLevel) continue;
    const ChunkInfo chunk = chain.At(found.index);
    const uint64_t hash = hashes[found.index];
    chunks.push_back({.position = chunk.position,
                      .window_chunks = spec.groups[chain.GroupAt(found.index)].window_chunks,
                      .tier = found.level,
                      .size_bytes = chunk.size_bytes,
                      .queued = sources_[found.level].queue.For(hash).contains(hash)});
  }
  if (chunks.empty()) return;
  tiers.reserve(sources_.size());
  for (const Source& source : sources_) {
    tiers.push_back({WithinLimit(source.Speed(clock_.Now()), source.limits.reading_bytes),
                     source.limits.window_bytes, source.limits.window_chunks});
  }
  hit.end = ChooseRestore({start, spec.chunk_tokens, boundaries, chunks, tiers}, prefill);
  for (uint32_t level = 1; level < sources_.size(); ++level) AddProbe(level, chain, hit);
}

// A tier that is judged too slow is never read, so its speed would never be measured again. This
// adds a few reads now and then, if the request restores none of the tier's chunks.
void ReadCostModel::AddProbe(uint32_t level, const Chain& chain, Hit& hit) {
  auto found = std::ranges::find(hit.chunks, level, &FoundChunk::level);
  if (found == hit.chunks.end()) return;
  const uint32_t position = chain.At(found->index).position;
  Source& source = sources_[level];
  if (position < hit.end || position >= hit.held_end || !source.meter.TakeProbe(clock_.Now())) {
    return;
  }
  uint64_t size_bytes = 0;
  for (size_t count = 0; found != hit.chunks.end() && count < kProbeChunks; ++found) {
    if (found->level != level) continue;
    const ChunkInfo chunk = chain.At(found->index);
    size_bytes += chunk.size_bytes;
    if (count++ > 0 && size_bytes > source.limits.window_bytes / 2) return;
    hit.probes.push_back(chunk);
  }
}

ReadCostModel::ExpectedReads::ExpectedReads(ReadCostModel& model, const Chain& chain,
                                            const Hit& hit)
    : model_(model) {
  if (!hit.below_pool) return;
  chunks_.reserve(hit.chunks.size());
  const absl::Span<const uint64_t> hashes = chain.hashes();
  const absl::Time until = model.clock_.Now() + kExpectedFor;
  MutexLock lock(model.mutex_);
  for (const FoundChunk& found : hit.chunks) {
    if (found.level == kPoolLevel) continue;
    const uint64_t hash = hashes[found.index];
    Queued& queued = model.sources_[found.level].Enqueue(hash, chain.At(found.index).size_bytes);
    ++queued.expected;
    queued.expected_until = until;
    chunks_.emplace_back(found.level, hash);
  }
}

ReadCostModel::ExpectedReads::~ExpectedReads() {
  if (chunks_.empty()) return;
  MutexLock lock(model_.mutex_);
  for (const auto& [level, hash] : chunks_) model_.sources_[level].Dequeue(hash, false);
}

void ReadCostModel::RecordTooSlow(const Chain& chain, const Hit& hit) {
  if (hit.end == hit.held_end) return;
  any_too_slow_ = true;
  MutexLock lock(mutex_);
  for (size_t index = chain.Index(hit.end, 0); index < chain.Index(hit.held_end, 0); ++index) {
    const uint64_t hash = chain.hashes()[index];
    too_slow_.Set(hash, too_slow_.Get(hash) >= kOnce ? kTwice : kOnce);
  }
}

bool ReadCostModel::TakeWantedInPool(const ChunkId& id) {
  if (!any_too_slow_) return false;
  const uint64_t hash = StableHash(id);
  MutexLock lock(mutex_);
  if (too_slow_.Get(hash) != kTwice) return false;
  too_slow_.Set(hash, kNever);
  return true;
}

ReadSpeed ReadCostModel::Speed(uint32_t level) const {
  MutexLock lock(mutex_);
  return sources_[level].Speed(clock_.Now());
}

}  // namespace kvloft
