#include "server/policy/change_detector.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace kvloft {
namespace {

constexpr Tick kSilentTicks = 128;
constexpr Tick kTicksPerCheck = 4;
// With this decay at each check, the counts have a half-life of 32 ticks.
constexpr float kDecayPerCheck = 0.917;
// A rate that is off by less than this factor is no surprise, because no forecast is exact.
constexpr float kTolerance = 1.5;
// This pseudo-count keeps a single reuse at an unlikely age from being a great surprise.
constexpr float kPriorReuses = 0.5;
// Steady real traffic stays below this log-likelihood ratio.
constexpr float kMaxSurprise = 10;

// Returns the log-likelihood ratio of a Poisson test: how much better a count explains itself than
// the nearest tolerated rate does.
float SurpriseAt(float seen, float expected) {
  seen += kPriorReuses;
  expected = std::max(expected, 0.0F) + kPriorReuses;
  const float tolerated = std::clamp(seen, expected / kTolerance, expected * kTolerance);
  return seen == tolerated ? 0 : seen * std::log(seen / tolerated) - seen + tolerated;
}

// Very small counts become 0, because subnormal numbers are slow.
void Decay(ByAge& counts) {
  for (float& count : counts) count = count < 1e-6F ? 0 : count * kDecayPerCheck;
}

}  // namespace

bool ChangeDetector::EndTick(const ByAge& expected) {
  for (size_t bin = 0; bin < kAgeBins; ++bin) expected_[bin] += expected[bin];
  if (++ticks_since_change_ % kTicksPerCheck != 0) return false;
  if (ticks_since_change_ <= kSilentTicks) {
    seen_ = expected_ = {};
    return false;
  }
  Decay(seen_);
  Decay(expected_);
  if (Surprise() <= kMaxSurprise) return false;
  ticks_since_change_ = 0;
  return true;
}

// The totals count too, because a small change at many ages shows in no single bin.
float ChangeDetector::Surprise() const {
  float surprise = SurpriseAt(std::accumulate(seen_.begin(), seen_.end(), 0.0F),
                              std::accumulate(expected_.begin(), expected_.end(), 0.0F));
  for (size_t bin = 0; bin < kAgeBins; ++bin) surprise += SurpriseAt(seen_[bin], expected_[bin]);
  return surprise;
}

}  // namespace kvloft
