#include "server/cache/feedback/engine_caches.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "common/status.h"

namespace kvloft {
namespace {

// An exclusive pool may cost a namespace this share of its hits.
constexpr double kMaxShareOnEngine = 0.05;
// The counts cover about this many requests.
constexpr double kRequestsCounted = 512;

// A generation means something only in the ledger of the pool that gave it. A pool that is made
// afresh knows nothing of the old one's purges, so it must refuse the old one's origins.
struct EngineOrigin {
  PlaceId pool = 0;
  Generation generation;
  uint32_t stored_at_seconds = 0;
};
static_assert(std::has_unique_object_representations_v<EngineOrigin>);

}  // namespace

void EngineCaches::Report(Attachment& owner, const Namespace& space,
                          const EngineCacheReport& report) {
  const SpaceId space_id = space.space_id(0);
  MutexLock lock(mutex_);
  if (owner.ended()) return;
  if (const auto found = by_space_.find(space_id); found != by_space_.end()) {
    const auto is_same = [&](const EngineCache& cache) {
      return cache.attachment == report.attachment && cache.id == report.engine_cache;
    };
    if (std::ranges::any_of(found->second.caches, is_same)) return;
  }
  Remove(report.attachment);
  owner.RecordEngineCache(report.engine_cache != 0 ? std::optional(report.capacity_bytes)
                                                   : std::nullopt);
  if (report.engine_cache == 0) return;
  Engines& engines = by_space_[space_id];
  engines.tenant = space.tenant_tag();
  engines.caches.push_back(
      {report.attachment, report.engine_cache, report.capacity_bytes, pool_.AddHolder()});
  spaces_[report.attachment] = space_id;
  capacity_bytes_ += report.capacity_bytes;
  accesses_.SetEngineCapacity(capacity_bytes_);
}

void EngineCaches::End(AttachmentId attachment) {
  MutexLock lock(mutex_);
  Remove(attachment);
}

void EngineCaches::Remove(AttachmentId attachment) {
  const auto node = spaces_.extract(attachment);
  if (!node) return;
  std::vector<EngineCache>& caches = by_space_[node.mapped()].caches;
  const auto cache = std::ranges::find(caches, attachment, &EngineCache::attachment);
  pool_.RemoveHolder(cache->holder);
  capacity_bytes_ -= cache->capacity_bytes;
  accesses_.SetEngineCapacity(capacity_bytes_);
  caches.erase(cache);
  if (caches.empty()) by_space_.erase(node.mapped());
}

std::optional<EngineCaches::Found> EngineCaches::Find(const Namespace& space, uint64_t id) const {
  if (id == 0) return std::nullopt;
  MutexLock lock(mutex_);
  const auto found = by_space_.find(space.space_id(0));
  if (found == by_space_.end()) return std::nullopt;
  const Engines& engines = found->second;
  const auto cache = std::ranges::find(engines.caches, id, &EngineCache::id);
  if (cache == engines.caches.end()) return std::nullopt;
  return Found{cache->holder,
               engines.on_engine <= kMaxShareOnEngine * (engines.served + engines.on_engine)};
}

void EngineCaches::RecordLookup(const Namespace& space, uint32_t served, uint32_t on_engine) {
  MutexLock lock(mutex_);
  const auto found = by_space_.find(space.space_id(0));
  if (found == by_space_.end()) return;
  Engines& engines = found->second;
  engines.served += served - engines.served / kRequestsCounted;
  engines.on_engine += on_engine - engines.on_engine / kRequestsCounted;
}

void EngineCaches::RecordPeerLookup(const ChunkId& id) {
  MutexLock lock(mutex_);
  const auto found = by_space_.find(id.space);
  if (found == by_space_.end()) return;
  if (accesses_.RecordWanted(found->second.tenant, id)) ++found->second.on_engine;
}

std::string EngineCaches::WriteOrigin(const Origin& origin) const {
  const EngineOrigin written{pool_.place().ids.front(), origin.generation,
                             origin.stored_at_seconds};
  return {reinterpret_cast<const char*>(&written), sizeof written};
}

absl::StatusOr<Origin> EngineCaches::ReadOrigin(absl::string_view bytes,
                                                const Origin& stamp) const {
  EngineOrigin read;
  if (bytes.size() != sizeof read) {
    return InvalidArgument("an origin is ", bytes.size(),
                           " bytes long; pass those that the response to the store had");
  }
  std::memcpy(&read, bytes.data(), sizeof read);
  if (read.pool != pool_.place().ids.front())
    read.generation.era = UINT32_MAX;  // No ledger reaches it.
  return Origin{stamp.tenant, stamp.name, read.generation,
                std::min(read.stored_at_seconds, stamp.stored_at_seconds)};
}

}  // namespace kvloft
