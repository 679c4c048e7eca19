// Attributes a replay's hits and load time to the tiers. A load's reply does not name its tiers, so
// the ledger reads the daemon's counters after each load. That is exact while one client makes one
// load at a time, and an estimate otherwise. Any thread may call it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "bench/tier_counters.h"
#include "common/mutex.h"

namespace kvloft::bench {

struct TierShare {
  std::string name;
  std::string type;
  uint64_t hit_chunks = 0;
  // These cover the loads in which this was the slowest tier: its own chunks, and the loads' whole
  // time.
  uint64_t timed_chunks = 0;
  absl::Duration time;
};

class TierLedger {
 public:
  TierLedger(const client::Client& client, std::vector<TierCounters> at_start);

  void RecordLoad(uint64_t chunks, absl::Duration time);
  // The hits are scaled to add up to those recorded, because the counters also include other
  // clients' hits.
  std::vector<TierShare> Shares();

 private:
  void Adopt(std::vector<TierCounters> counters) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const client::Client& client_;
  Mutex mutex_{LockRank::kBench};
  std::vector<TierCounters> last_ ABSL_GUARDED_BY(mutex_);
  std::vector<TierShare> shares_ ABSL_GUARDED_BY(mutex_);
  uint64_t recorded_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft::bench
