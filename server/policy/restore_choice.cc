#include "server/policy/restore_choice.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

namespace kvloft {
namespace {

constexpr double kMaxBusyShare = 0.9;

// Returns how many requests a second of prefill delays, this one included. That is the number
// waiting now or, if it is larger, the 1 / (1 - utilization) of an M/M/1 queue.
double RequestsDelayed(const PrefillCost& prefill) {
  return std::max(1.0 + prefill.waiting_requests,
                  1 / (1 - std::min(prefill.busy_share, kMaxBusyShare)));
}

// The reads that are needed to resume at one boundary, summed by tier.
class Reads {
 public:
  explicit Reads(absl::Span<const TierToRead> tiers) : tiers_(tiers), sums_(tiers.size()) {}

  void Add(const ChunkToRead& chunk, int sign) {
    const TierToRead& tier = tiers_[chunk.tier];
    const uint64_t at_a_time = std::min(
        std::max<uint64_t>((tier.window_bytes - 1) / chunk.size_bytes + 1, 2), tier.window_chunks);
    Sum& sum = sums_[chunk.tier];
    sum.chunks += sign;
    sum.windows += sign / static_cast<double>(at_a_time);
    if (!chunk.queued) sum.size_bytes += sign * static_cast<double>(chunk.size_bytes);
  }

  // A load waits one latency for each read window, while the tiers drain their queues in parallel.
  // The longer of these two times counts.
  double Seconds() const {
    double waits = 0;
    double longest_queue = 0;
    for (size_t tier = 0; tier < tiers_.size(); ++tier) {
      const Sum& sum = sums_[tier];
      if (sum.chunks == 0) continue;
      const ReadSpeed& speed = tiers_[tier].speed;
      waits += absl::ToDoubleSeconds(speed.latency) * std::ceil(sum.windows - 1e-6);
      if (!speed.bandwidth_is_limit) continue;
      const double size_bytes = static_cast<double>(speed.queued_bytes) + sum.size_bytes;
      longest_queue = std::max(longest_queue, size_bytes / speed.bytes_per_second);
    }
    return std::max(waits, longest_queue);
  }

 private:
  struct Sum {
    int64_t chunks = 0;
    double windows = 0;
    double size_bytes = 0;
  };

  const absl::Span<const TierToRead> tiers_;
  std::vector<Sum> sums_;
};

}  // namespace

uint32_t ChooseRestore(const RestoreOffer& offer, const PrefillCost& prefill) {
  const double weight = RequestsDelayed(prefill);
  const double tokens = offer.chunk_tokens;
  Reads reads(offer.tiers);
  // A min-heap of the chunks of sliding-window groups, by the last boundary that needs them.
  using Leaving = std::pair<uint64_t, const ChunkToRead*>;
  std::priority_queue<Leaving, std::vector<Leaving>, std::greater<>> leaving;
  const ChunkToRead* next = offer.chunks.begin();
  uint32_t best = offer.start;
  double best_gain = 0;
  for (const uint32_t end : offer.boundaries) {
    for (; next != offer.chunks.end() && next->position < end; ++next) {
      reads.Add(*next, 1);
      if (next->window_chunks == 0) continue;
      leaving.emplace(uint64_t{next->position} + next->window_chunks, next);
    }
    for (; !leaving.empty() && leaving.top().first < end; leaving.pop()) {
      reads.Add(*leaving.top().second, -1);
    }
    const double gain =
        weight * prefill.Seconds(offer.start * tokens, end * tokens) - reads.Seconds();
    if (gain < best_gain) continue;
    best = end;
    best_gain = gain;
  }
  return best;
}

}  // namespace kvloft
