// Pins that a client can extend and end by name, such as one for each conversation. They carry out
// vLLM's `kv_hints`. Any thread may call it, with no lock of the cache held.
//
// A named pin is a set of keys of one namespace, with one deadline. A key may be in several pins,
// and is protected until the last of them ends. This class keeps the names, the keys and the
// deadlines. TimedPins holds the chunks, within the same budgets as for `keep_seconds`.
//
// An engine learns of a pin when a request arrives, and has the keys only when it ends. An unpin in
// between must cancel that pin, whichever engine sends it. So each tenant's unpins are numbered, a
// *ticket* is the number of the latest, and Add does nothing if its name was unpinned after its
// ticket.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/fair_limiter.h"
#include "common/mutex.h"
#include "server/arena/arena.h"
#include "server/cache/model/namespaces.h"
#include "server/cache/model/requests.h"
#include "server/cache/retention/retention.h"
#include "server/cache/tiering/timed_pins.h"

namespace kvloft {

class NamedPins {
 public:
  NamedPins(Arena& pool, TimedPins& timed_pins, const Retention& retention, const Clock& clock);

  // Adds the keys to the pin, and moves its deadline if that makes it later. Returns a ticket.
  // ResourceExhausted if the tenant has as many pins or keys as it may, and then nothing is added.
  absl::StatusOr<uint64_t> Add(const std::shared_ptr<const Namespace>& space,
                               const PinParams& params);
  // Ends the pin. With `params.drop` it returns the keys that nothing protects any longer, whose
  // chunks it has removed from the pool.
  absl::StatusOr<std::vector<Key>> Remove(const Namespace& space, const UnpinParams& params);
  // Ends the pins that have expired or were purged.
  void Tick();

 private:
  // A digest of the namespace's id, which includes the tenant, and of the client's name.
  using Name = Id<struct PinNameTag>;
  using Deadlines = std::multimap<absl::Time, Name>;

  struct Member {
    absl::Time last_added;
    FairLimiter::Permit permit;  // The keys that one call has brought share it.
  };
  struct NamedPin {
    std::shared_ptr<const Namespace> space;
    Origin stamp;
    Deadlines::iterator deadline;
    FairLimiter::Permit permit;
    absl::flat_hash_map<Key, Member> members;
  };
  // The latest unpins of one name.
  struct Unpins {
    uint64_t latest = 0;
    uint64_t batch = 0;  // Of the latest.
    uint64_t latest_of_other_batch = 0;
  };

  static absl::StatusOr<Name> NameIn(const Namespace& space, const std::string& name);
  bool WasCancelled(const Name& name, const PinParams& params) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Extend(const Name& name, const std::shared_ptr<const Namespace>& space,
                      const PinParams& params) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ForgetAbsentKeys(NamedPin& pin) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndDeadPins() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::vector<Key> End(Name name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Leave(const Namespace& space, const Key& key) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Arena& pool_;
  TimedPins& timed_pins_;
  const Retention& retention_;
  const Clock& clock_;
  FairLimiter pin_limiter_;
  FairLimiter chunk_limiter_;

  Mutex mutex_{LockRank::kCacheTable};
  absl::flat_hash_map<Name, NamedPin> pins_ ABSL_GUARDED_BY(mutex_);
  Deadlines deadlines_ ABSL_GUARDED_BY(mutex_);
  // How many pins have each key, under the id of its chunk in the first group.
  absl::flat_hash_map<ChunkId, uint32_t> pin_counts_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<NameTag, uint64_t> tickets_ ABSL_GUARDED_BY(mutex_);  // By tenant.
  absl::flat_hash_map<NameTag, absl::flat_hash_map<Name, Unpins>> unpins_ ABSL_GUARDED_BY(mutex_);
  uint64_t ledger_changes_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft
