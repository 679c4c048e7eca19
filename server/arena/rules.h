// What a tier may keep: the purges, each tenant's TTL, and each tenant's share of the tier. Once it
// is shared it never changes, and any thread may call it.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "common/clock.h"
#include "server/arena/origin.h"
#include "server/arena/purge_ledger.h"

namespace kvloft {

struct TenantRule {
  absl::Duration ttl = absl::InfiniteDuration();
  // The most of the tier that the tenant may fill, from 0 to 1. Below that, a full tier evicts from
  // the tenant that has used the largest part of its share.
  double share = 1;
};

// The default keeps everything that was stored before any purge.
struct Rules {
  const TenantRule& Of(NameTag tenant) const;
  // Whether any tenant has a TTL.
  bool Expires() const;

  // For a chunk that is stored now.
  Origin Stamp(NameTag tenant, NameTag name) const;
  absl::Time ExpiryOf(const Origin& origin) const {
    return absl::FromUnixSeconds(origin.stored_at_seconds) + Of(origin.tenant).ttl;
  }
  Verdict Judge(const Origin& origin) const;
  bool Live(const Origin& origin) const { return Judge(origin) == Verdict::kLive; }

  // Never null.
  std::shared_ptr<const PurgeLedger> purges = std::make_shared<PurgeLedger>();
  // The time of day. It may be null where there is no TTL.
  std::shared_ptr<const Clock> calendar;
  absl::flat_hash_map<NameTag, TenantRule> tenants;
  TenantRule others;
};

}  // namespace kvloft
