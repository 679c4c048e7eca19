// Measures how fast a tier reads, from the reads that it is asked for anyway. Not thread-safe.
//
// The latency is the time of a read that finds the tier idle. The bandwidth is what the tier
// delivers while reads queue up in it; until they have, it is only known to be at least what was
// delivered.
#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace kvloft {

struct ReadSpeed {
  absl::Duration latency;  // Zero until it is known.
  double bytes_per_second = 0;
  bool bandwidth_is_limit = false;
  uint64_t queued_bytes = 0;  // Being read, or about to be. The meter leaves this to its owner.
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
  // A tier that is thought slow is not read, and so would be thought slow for ever. True, at most
  // once in ten latencies, if it has been idle for so long that the caller should read a little.
  bool TakeProbe(absl::Time now);

 private:
  // Reads that ended one after another, for long enough to tell a rate.
  struct Round {
    absl::Time began;
    double size_bytes = 0;
    int64_t reads = 0;
    absl::Duration waited;  // By all of them together.
  };

  void NoteLatency(absl::Duration latency);
  void EndRound(absl::Time now);

  ReadSpeed speed_;
  int64_t reading_ = 0;
  absl::Time last_progress_ = absl::InfinitePast();
  absl::Time last_probe_ = absl::InfinitePast();
  Round round_;
  double limit_evidence_bytes_ = 0;
};

}  // namespace kvloft
