#include "server/cache/restart/replay.h"

#include <memory>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "server/cache/access_log/access_log.h"
#include "server/cache/access_log/log_format.h"

namespace kvloft {
namespace {

constexpr size_t kMaxCachedNamespaces = 1024;

class Replay {
 public:
  Replay(const TierStack& tiers, const Retention& retention, AccessTracker& accesses)
      : tiers_(tiers), retention_(retention), accesses_(accesses) {
    for (Level level = kPoolLevel; level < tiers.end_level(); ++level) {
      for (const auto& [tenant, used_bytes] : tiers.StateAt(level).used_bytes_by_tenant) {
        if (used_bytes > 0) tenants_.insert(tenant);
      }
    }
  }

  // Returns false if it leaves the access out.
  bool Play(const LoggedAccess& access) {
    const Origin& origin = access.space.origin;
    if (!tenants_.contains(origin.tenant) || retention_.Purged(origin)) return false;
    // The chain gets a new stamp, because after a reboot the pool has another ledger of purges.
    const Chain chain(NamespaceOf(access.space), access.keys,
                      retention_.NewOrigin(origin.tenant, origin.name));
    switch (access.kind) {
      case LoggedAccess::Kind::kLookup:
        PlayLookup(access, chain);
        return true;
      case LoggedAccess::Kind::kStore:
        PlayStore(access, chain);
        return true;
      case LoggedAccess::Kind::kEnding:
        if (const auto use = accesses_.RecordEnding(chain, static_cast<Ending>(access.ending))) {
          Touch(chain.ids(), *use);
        }
        return true;
    }
    return false;
  }

 private:
  std::shared_ptr<const Namespace> NamespaceOf(const LoggedNamespace& logged) {
    if (namespaces_.size() == kMaxCachedNamespaces) namespaces_.clear();
    std::shared_ptr<const Namespace>& space = namespaces_[logged.id];
    if (space != nullptr) return space;
    NamespaceSpec spec{.chunk_tokens = logged.chunk_tokens};
    for (const LoggedNamespace::Group& group : logged.groups) {
      spec.groups.push_back({group.chunk_bytes, group.window_chunks});
    }
    return space = std::make_shared<Namespace>(std::move(spec), logged.id, logged.origin);
  }

  void PlayLookup(const LoggedAccess& access, const Chain& chain) {
    Hit hit{.end = access.end, .held_end = access.held_end, .partial_end = chain.positions()};
    const size_t end = chain.Index(access.end, 0);
    for (size_t index = chain.Index(access.start, 0); !access.marks.empty() && index < end;
         ++index) {
      if (access.Has(index)) hit.chunks.push_back({.index = static_cast<uint32_t>(index)});
    }
    accesses_.SetEngineCapacity(access.engine_bytes);
    Touch(chain.ids().first(end),
          accesses_.RecordLookup(chain, access.start, hit, access.session).use);
  }

  // The log does not say what became of a store, so each counts as a success.
  void PlayStore(const LoggedAccess& access, const Chain& chain) {
    const auto has = [&access](size_t index) { return access.Has(index); };
    Touch(chain.ids(), accesses_.RecordStore(chain, access.start, access.end, has));
    accesses_.RecordFate(chain, access.start, access.end, Fate::kStored);
  }

  // A shared tier stores its own order, and would tell other daemons of these uses as new ones.
  void Touch(absl::Span<const ChunkId> chain, const Access& use) {
    tiers_.pool().arena().Touch(chain, use);
    for (Level level = 1; level < tiers_.end_level(); ++level) {
      if (!tiers_.traits(level).shared) tiers_.tier(level).Touch(chain, use);
    }
  }

  const TierStack& tiers_;
  const Retention& retention_;
  AccessTracker& accesses_;
  absl::flat_hash_set<NameTag> tenants_;
  absl::flat_hash_map<NamespaceId, std::shared_ptr<const Namespace>> namespaces_;
};

}  // namespace

uint64_t ReplayAccesses(absl::Span<const absl::string_view> segments, const TierStack& tiers,
                        const Retention& retention, AccessTracker& accesses) {
  Replay replay(tiers, retention, accesses);
  uint64_t played = 0;
  ForEachAccess(segments, AccessLog::kMaxReplayCost,
                [&](const LoggedAccess& access) { played += replay.Play(access) ? 1 : 0; });
  accesses.SetEngineCapacity(0);  // The engines have yet to attach again.
  return played;
}

}  // namespace kvloft
