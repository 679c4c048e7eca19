#include "bench/tier_ledger.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "workload/trace.h"

namespace kvloft::bench {
namespace {

// The counters start from 0 with each process, so a decrease means a restart.
bool Restarted(const std::vector<TierCounters>& before, const std::vector<TierCounters>& after) {
  return !std::ranges::equal(before, after, [](const TierCounters& old, const TierCounters& now) {
    return old.hit_tokens <= now.hit_tokens && old.read_bytes <= now.read_bytes;
  });
}

}  // namespace

TierLedger::TierLedger(const client::Client& client, std::vector<TierCounters> at_start)
    : client_(client) {
  MutexLock lock(mutex_);
  Adopt(std::move(at_start));
}

void TierLedger::Adopt(std::vector<TierCounters> counters) {
  for (size_t i = shares_.size(); i < counters.size(); ++i) {
    shares_.push_back({.name = counters[i].name, .type = counters[i].type});
  }
  last_ = std::move(counters);
}

void TierLedger::RecordLoad(uint64_t chunks, absl::Duration time) {
  if (chunks == 0) return;
  MutexLock lock(mutex_);
  recorded_chunks_ += chunks;
  std::vector<uint64_t> from_tier = {chunks};
  if (shares_.size() > 1) {
    absl::StatusOr<std::vector<TierCounters>> now = ReadTierCounters(client_);
    if (!now.ok()) return;  // The replay's next call meets the same error, and handles it.
    if (Restarted(last_, *now)) last_.assign(now->size(), {});
    from_tier.resize(now->size());
    for (size_t i = 0; i < now->size(); ++i) {
      from_tier[i] = ((*now)[i].hit_tokens - last_[i].hit_tokens) / kTraceChunkTokens;
    }
    Adopt(*std::move(now));
  }
  bool timed = false;
  for (size_t i = from_tier.size(); i-- > 0;) {
    shares_[i].hit_chunks += from_tier[i];
    if (from_tier[i] == 0 || std::exchange(timed, true)) continue;
    shares_[i].timed_chunks += std::min(from_tier[i], chunks);
    shares_[i].time += time;
  }
}

std::vector<TierShare> TierLedger::Shares() {
  MutexLock lock(mutex_);
  std::vector<TierShare> shares = shares_;
  uint64_t counted_chunks = 0;
  for (const TierShare& share : shares) counted_chunks += share.hit_chunks;
  if (counted_chunks == 0) return shares;
  const double scale = static_cast<double>(recorded_chunks_) / counted_chunks;
  for (TierShare& share : shares) share.hit_chunks = std::llround(share.hit_chunks * scale);
  return shares;
}

}  // namespace kvloft::bench
