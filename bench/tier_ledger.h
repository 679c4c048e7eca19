// Divides a replay's hits and load time among the tiers. A load's answer does not name its tiers,
// so the ledger reads the daemon's counters after each. That is exact while loads come one at a
// time from one client, and an estimate otherwise. Any thread may call it.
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
  // Of the loads in which this was the slowest tier: its own chunks, and all of their time.
  uint64_t timed_chunks = 0;
  absl::Duration time;
};

class TierLedger {
 public:
  TierLedger(const client::Client& client, std::vector<TierCounters> at_start);

  void RecordLoad(uint64_t chunks, absl::Duration time);
  // Their hits are scaled to add up to those recorded, which other clients' would upset.
  std::vector<TierShare> Shares();

 private:
  void Adopt(std::vector<TierCounters> counters) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const client::Client& client_;
  Mutex mutex_;
  std::vector<TierCounters> last_ ABSL_GUARDED_BY(mutex_);
  std::vector<TierShare> shares_ ABSL_GUARDED_BY(mutex_);
  uint64_t recorded_chunks_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace kvloft::bench
