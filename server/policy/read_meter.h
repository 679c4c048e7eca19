// Estimates a tier's latency and bandwidth passively, from the reads that it serves anyway. Not
// thread-safe.
//
// The latency is an exponentially weighted moving average over the reads that find the tier idle.
// The bandwidth is what the tier delivers while reads queue in it. Until they have queued, the
// highest rate seen is only a lower bound.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace kvloft {

struct ReadSpeed {
  // It is zero until a read has been measured.
  absl::Duration latency;
  double bytes_per_second = 0;
  // False while `bytes_per_second` is only a lower bound.
  bool bandwidth_is_limit = false;
  // The bytes that are being read or are about to be. The meter's owner fills this in.
  uint64_t queued_bytes = 0;
};

class ReadMeter {
 public:
  struct Read {
    absl::Time began;
    uint64_t size_bytes = 0;
    bool found_idle = false;
  };

  Read Begin(uint64_t size_bytes, absl::Time now);
  void End(const Read& read, bool delivered, absl::Time now);

  ReadSpeed Speed(absl::Time now) const;
  // A tier that is estimated to be slow gets no reads, so its estimate would never recover. Returns
  // true if the tier has been idle for so long that the caller should read a little as a probe.
  // Probes are ten latencies apart, within 1 to 30 s.
  bool TakeProbe(absl::Time now);

 private:
  // A sampling interval: consecutive reads over a time that is long enough to measure a rate.
  struct Round {
    absl::Time began;
    double size_bytes = 0;
    int64_t reads = 0;
    // The sum of the reads' durations.
    absl::Duration waited;
  };

  void AddLatencySample(absl::Duration latency);
  void EndRound(absl::Time now);

  ReadSpeed speed_;
  int64_t reads_in_flight_ = 0;
  absl::Time last_progress_ = absl::InfinitePast();
  absl::Time last_probe_ = absl::InfinitePast();
  Round round_;
  // The decayed sum of the bytes on which the bandwidth's estimate rests.
  double bandwidth_weight_bytes_ = 0;
};

}  // namespace kvloft
