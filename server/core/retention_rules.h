// What a tier may hold: the purges, each tenant's TTL, and each tenant's share of the tier. A chunk
// that they allow is *live*. Rules are immutable once shared, so any thread may call them.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/time/time.h"
#include "server/core/origin.h"
#include "server/core/place_list.h"
#include "server/core/purge_ledger.h"
#include "server/core/ttl_clock.h"

namespace kvloft {

struct TenantRule {
  friend bool operator==(const TenantRule&, const TenantRule&) = default;

  absl::Duration ttl = absl::InfiniteDuration();
  // The most of the tier that the tenant may fill, from 0 to 1. Below that, a full tier evicts from
  // the tenant that has used the largest part of its share.
  double share = 1;
};

// By default there is no purge, TTL or quota.
struct RetentionRules {
  const TenantRule& Of(NameTag tenant) const;
  // Whether any tenant has a TTL.
  bool Expires() const;

  // The origin of a chunk that is stored now.
  Origin NewOrigin(NameTag tenant, NameTag name) const;
  // Until the chunk expires, which may be never.
  absl::Duration LifeLeft(const Origin& origin) const;
  Liveness Judge(const Origin& origin) const;
  bool Live(const Origin& origin) const { return Judge(origin) == Liveness::kLive; }
  // Whether a listing names the chunk. One that a clock in doubt withholds may be served again
  // without any event, so observers must know of it all along.
  bool Listed(const Origin& origin) const {
    const Liveness liveness = Judge(origin);
    return liveness == Liveness::kLive || liveness == Liveness::kClockInDoubt;
  }

  // A tier is given the pool's rules, and turns them into those of each of its places with this.
  RetentionRules For(std::shared_ptr<const PurgeLedger> ledger_of_place) const;
  // These translate the origin of a chunk that is copied between the pool and the place. One that
  // is purged where it comes from is not live where it goes.
  Origin FromPool(const Origin& origin) const;
  Origin ToPool(const Origin& origin) const;

  // Never null.
  std::shared_ptr<const PurgeLedger> purges = std::make_shared<PurgeLedger>();
  // Null in the pool's own rules.
  std::shared_ptr<const PurgeLedger> pool_purges;
  // Null where one ledger holds for all places.
  std::shared_ptr<const PlaceList> places;
  // It may be null where there is no TTL.
  std::shared_ptr<const TtlClock> ttl_clock;
  absl::flat_hash_map<NameTag, TenantRule> tenants;
  TenantRule others;
};

}  // namespace kvloft
