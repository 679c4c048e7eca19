#include "server/policy/read_meter.h"

#include <algorithm>
#include <cmath>

namespace kvloft {
namespace {

constexpr double kSampleWeight = 0.25;
// A read that is so many times quicker than the estimate proves the estimate out of date.
constexpr int kRecovery = 4;
// Reads have queued if they took so many times the latency.
constexpr double kQueueing = 1.5;
// A round lasts for so many times the mean wait of its reads, unless the tier falls idle first.
constexpr int kWaitsPerRound = 2;

constexpr int kLatenciesPerProbe = 10;
constexpr absl::Duration kLeastProbePause = absl::Seconds(1);
constexpr absl::Duration kLongestProbePause = absl::Seconds(30);

}  // namespace

ReadMeter::Read ReadMeter::Begin(uint64_t size_bytes, absl::Time now) {
  const bool idle = reading_++ == 0;
  if (idle) {
    round_ = {.began = now};
    last_progress_ = now;
  }
  return {.began = now, .size_bytes = size_bytes, .found_idle = idle};
}

void ReadMeter::End(const Read& read, bool delivered, absl::Time now) {
  --reading_;
  last_progress_ = now;
  const absl::Duration took = now - read.began;
  if (delivered) {
    if (took * kRecovery < speed_.latency || speed_.latency == absl::ZeroDuration()) {
      speed_.latency = took;
    } else if (read.found_idle) {
      NoteLatency(took);
    }
    round_.size_bytes += static_cast<double>(read.size_bytes);
    round_.waited += took;
    ++round_.reads;
  } else if (read.found_idle && took > speed_.latency) {
    NoteLatency(took);  // A failure shows that the tier is slow, but never that it is quick.
  }
  if (reading_ == 0 || (now - round_.began) * round_.reads > round_.waited * kWaitsPerRound) {
    EndRound(now);
  }
}

ReadSpeed ReadMeter::Speed(absl::Time now) const {
  ReadSpeed speed = speed_;
  // A tier that hangs is slow before any read has ended.
  if (reading_ > 0) speed.latency = std::max(speed.latency, now - last_progress_);
  return speed;
}

bool ReadMeter::TakeProbe(absl::Time now) {
  const absl::Duration pause =
      std::clamp(speed_.latency * kLatenciesPerProbe, kLeastProbePause, kLongestProbePause);
  if (reading_ > 0 || now < std::max(last_progress_, last_probe_) + pause) return false;
  last_probe_ = now;
  return true;
}

void ReadMeter::NoteLatency(absl::Duration latency) {
  speed_.latency += (latency - speed_.latency) * kSampleWeight;
}

void ReadMeter::EndRound(absl::Time now) {
  const Round round = round_;
  round_ = {.began = now};
  if (round.reads == 0 || now <= round.began) return;
  const double rate = round.size_bytes / absl::ToDoubleSeconds(now - round.began);
  const bool queued = round.waited > speed_.latency * round.reads * kQueueing;
  double& bandwidth = speed_.bytes_per_second;
  if (queued) {
    // A few slow reads say little against many quick ones.
    limit_evidence_bytes_ = limit_evidence_bytes_ * (1 - kSampleWeight) + round.size_bytes;
    const bool recovered = rate > bandwidth * kRecovery;
    bandwidth =
        recovered ? rate : std::lerp(bandwidth, rate, round.size_bytes / limit_evidence_bytes_);
    speed_.bandwidth_is_limit = true;
  } else if (rate > bandwidth) {
    if (rate > bandwidth * kQueueing) speed_.bandwidth_is_limit = false;
    bandwidth = rate;
    limit_evidence_bytes_ = std::max(limit_evidence_bytes_, round.size_bytes);
  }
}

}  // namespace kvloft
