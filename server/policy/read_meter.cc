#include "server/policy/read_meter.h"

#include <algorithm>
#include <cmath>

namespace kvloft {
namespace {

constexpr double kSampleWeight = 0.25;
// A sample that is this many times faster than the estimate replaces it at once.
constexpr int kRecoveryFactor = 4;
// Reads count as queued if on average they took this many times the latency.
constexpr double kQueueingFactor = 1.5;
// A round lasts this many times the mean duration of its reads, unless the tier falls idle first.
constexpr int kWaitsPerRound = 2;

constexpr int kLatenciesPerProbe = 10;
constexpr absl::Duration kMinProbePause = absl::Seconds(1);
constexpr absl::Duration kMaxProbePause = absl::Seconds(30);

}  // namespace

ReadMeter::Read ReadMeter::Begin(uint64_t size_bytes, absl::Time now) {
  const bool idle = reads_in_flight_++ == 0;
  if (idle) {
    round_ = {.began = now};
    last_progress_ = now;
  }
  return {.began = now, .size_bytes = size_bytes, .found_idle = idle};
}

void ReadMeter::End(const Read& read, bool delivered, absl::Time now) {
  --reads_in_flight_;
  last_progress_ = now;
  const absl::Duration took = now - read.began;
  if (delivered) {
    if (took * kRecoveryFactor < speed_.latency || speed_.latency == absl::ZeroDuration()) {
      speed_.latency = took;
    } else if (read.found_idle) {
      AddLatencySample(took);
    }
    round_.size_bytes += static_cast<double>(read.size_bytes);
    round_.waited += took;
    ++round_.reads;
  } else if (read.found_idle && took > speed_.latency) {
    AddLatencySample(took);  // A failure shows that the tier is slow, but never that it is quick.
  }
  if (reads_in_flight_ == 0 ||
      (now - round_.began) * round_.reads > round_.waited * kWaitsPerRound) {
    EndRound(now);
  }
}

ReadSpeed ReadMeter::Speed(absl::Time now) const {
  ReadSpeed speed = speed_;
  // A tier that hangs must count as slow although none of its reads has ended.
  if (reads_in_flight_ > 0) speed.latency = std::max(speed.latency, now - last_progress_);
  return speed;
}

bool ReadMeter::TakeProbe(absl::Time now) {
  const absl::Duration pause =
      std::clamp(speed_.latency * kLatenciesPerProbe, kMinProbePause, kMaxProbePause);
  if (reads_in_flight_ > 0 || now < std::max(last_progress_, last_probe_) + pause) return false;
  last_probe_ = now;
  return true;
}

void ReadMeter::AddLatencySample(absl::Duration latency) {
  speed_.latency += (latency - speed_.latency) * kSampleWeight;
}

void ReadMeter::EndRound(absl::Time now) {
  const Round round = round_;
  round_ = {.began = now};
  if (round.reads == 0 || now <= round.began) return;
  const double rate = round.size_bytes / absl::ToDoubleSeconds(now - round.began);
  const bool queued = round.waited > speed_.latency * round.reads * kQueueingFactor;
  double& bandwidth = speed_.bytes_per_second;
  if (queued) {
    // Rounds are weighted by their bytes, so that a few slow reads do not outweigh many fast ones.
    bandwidth_weight_bytes_ = bandwidth_weight_bytes_ * (1 - kSampleWeight) + round.size_bytes;
    const bool recovered = rate > bandwidth * kRecoveryFactor;
    bandwidth =
        recovered ? rate : std::lerp(bandwidth, rate, round.size_bytes / bandwidth_weight_bytes_);
    speed_.bandwidth_is_limit = true;
  } else if (rate > bandwidth) {
    if (rate > bandwidth * kQueueingFactor) speed_.bandwidth_is_limit = false;
    bandwidth = rate;
    bandwidth_weight_bytes_ = std::max(bandwidth_weight_bytes_, round.size_bytes);
  }
}

}  // namespace kvloft
