// A count of durations in fixed buckets. Any thread may record and read.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "absl/time/time.h"

namespace kvloft {

// The upper bound of each bucket. One more bucket takes the rest.
inline constexpr std::array kLatencyBoundsSeconds = {25e-6,  50e-6, 100e-6, 250e-6, 500e-6, 1e-3,
                                                     2.5e-3, 5e-3,  10e-3,  25e-3,  50e-3,  0.1,
                                                     0.25,   0.5,   1.0,    2.5,    5.0,    10.0};

struct Latencies {
  std::array<uint64_t, kLatencyBoundsSeconds.size() + 1> counts{};  // Not cumulative.
  absl::Duration total;
};

class LatencyHistogram {
 public:
  void Record(absl::Duration latency) {
    const auto bound =
        std::ranges::lower_bound(kLatencyBoundsSeconds, absl::ToDoubleSeconds(latency));
    ++counts_[bound - kLatencyBoundsSeconds.begin()];
    total_ns_ += absl::ToInt64Nanoseconds(latency);
  }

  Latencies Read() const {
    Latencies latencies{.total = absl::Nanoseconds(total_ns_.load())};
    std::ranges::copy(counts_, latencies.counts.begin());
    return latencies;
  }

 private:
  std::array<std::atomic<uint64_t>, kLatencyBoundsSeconds.size() + 1> counts_{};
  std::atomic<int64_t> total_ns_ = 0;
};

}  // namespace kvloft
