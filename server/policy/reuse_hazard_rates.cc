#include "server/policy/reuse_hazard_rates.h"

#include <algorithm>
#include <cmath>

namespace kvloft {
namespace {

// Evidence halves in this time, and more slowly at ages that take longer to observe.
constexpr double kHalfLifeTicks = 1024;
constexpr double kHalfLifeAges = 4;

// How much evidence, in requests, counts as much as each guess that it replaces.
constexpr float kRequestsForAge = 4;
constexpr float kReturnsForTrait = 2;
constexpr float kReturnsForTraitAtAge = 4;
constexpr float kReturnsForKind = 16;

// How much a bin borrows from the next: from its neighbours, or from all ages.
constexpr float kNear = 0.5;
constexpr float kFar = 0.9;

// Both over the age. The least keeps the order LRU where nothing ever comes back.
constexpr float kFirstGuessRate = 0.1;
constexpr float kLeastRate = 1e-4;

// Less than this is rounding, and would decay into subnormal numbers, which are slow.
constexpr float kNegligible = 1e-6;

float Faded(double value, float keep) { return value < kNegligible ? 0 : value * keep; }

// Adds to each bin the others, each weighted by `borrow` to the power of its distance.
ByAge Smooth(ByAge values, float borrow) {
  for (float& value : values) value += kNegligible;
  for (size_t bin = 1; bin < kAgeBins; ++bin) values[bin] += borrow * values[bin - 1];
  for (size_t bin = kAgeBins - 1; bin-- > 0;) {
    values[bin] = values[bin] * (1 - borrow * borrow) + borrow * values[bin + 1];
  }
  return values;
}

// At each age, the most hits for each tick held that any time of giving up yields: a chunk that is
// unlikely to come back now is still worth keeping if it is likely to soon.
ByAge WorthOf(const ByAge& rates) {
  struct Stretch {
    float hits;
    float ticks;
    float still_waiting;
  };
  // The later ages, cut into stretches of falling worth. The nearest is last.
  std::array<Stretch, kAgeBins> later;
  size_t count = 0;
  ByAge worth;
  for (size_t bin = kAgeBins; bin-- > 0;) {
    const float exponent = rates[bin] * static_cast<float>(WidthOf(bin));
    // Close to 1 - exp(-exponent).
    const float growth = exponent * (1 + exponent / 2);
    const float hits = growth / (1 + growth);
    Stretch stretch{hits, hits / rates[bin], 1 - hits};
    while (count > 0 &&
           later[count - 1].hits * stretch.ticks > stretch.hits * later[count - 1].ticks) {
      const Stretch& next = later[--count];
      stretch.hits += stretch.still_waiting * next.hits;
      stretch.ticks += stretch.still_waiting * next.ticks;
      stretch.still_waiting *= next.still_waiting;
    }
    later[count++] = stretch;
    worth[bin] = stretch.hits / stretch.ticks;
  }
  return worth;
}

}  // namespace

Kind ReuseHazardRates::KindOf(const Traits& traits) {
  const auto [found, added] = kinds_.try_emplace(traits, records_.size());
  if (added) records_.push_back({.traits = traits});
  return found->second;
}

void ReuseHazardRates::AddWaiting(Kind kind, size_t bin, double weight, Tick time) {
  records_[kind].waiting[bin] += weight;
  records_[kind].waited[bin] -= weight * static_cast<double>(time - settled_);
}

void ReuseHazardRates::AddReturn(Kind kind, size_t bin, double weight, Tick time) {
  AddWaiting(kind, bin, -weight, time);
  records_[kind].returns[bin] += weight;
}

std::shared_ptr<const Forecast> ReuseHazardRates::Predict(Tick now) {
  Settle(now);
  const ByAge overall = OverallRates();
  std::vector<ByAge> rates(records_.size(), overall);
  for (size_t trait = 0; trait < kTraits; ++trait) ApplyTrait(trait, rates);
  rates[kUnknownKind] = overall;
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    ByAge expected;
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      expected[bin] = records_[kind].waited[bin] * rates[kind][bin];
    }
    expected = Smooth(expected, kNear);
    const ByAge seen = Smooth(records_[kind].returns, kNear);
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      rates[kind][bin] *= (seen[bin] + kReturnsForKind) / (expected[bin] + kReturnsForKind);
    }
    rates[kind] = WorthOf(rates[kind]);
  }
  return std::make_shared<const Forecast>(Forecast{std::move(rates)});
}

void ReuseHazardRates::Settle(Tick now) {
  const auto ticks = static_cast<double>(now - settled_);
  settled_ = now;
  ByAge keep;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    keep[bin] = std::exp2(-ticks / (kHalfLifeTicks + kHalfLifeAges * FirstAgeOf(bin)));
  }
  for (Record& record : records_) {
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      record.waited[bin] = Faded(record.waited[bin] + record.waiting[bin] * ticks, keep[bin]);
      record.returns[bin] = Faded(record.returns[bin], keep[bin]);
    }
  }
}

// Where evidence ends the rate is guessed to fall as the age grows, which is what LRU assumes.
ByAge ReuseHazardRates::OverallRates() const {
  ByAge returns{};
  ByAge waited{};
  for (const Record& record : records_) {
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      returns[bin] += record.returns[bin];
      waited[bin] += record.waited[bin];
    }
  }
  ByAge rates;
  float guess = kFirstGuessRate;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    const auto age = static_cast<float>(FirstAgeOf(bin) + 1);
    const auto width = static_cast<float>(WidthOf(bin));
    const float guessed_wait = kRequestsForAge * width;
    rates[bin] = std::max((returns[bin] + guessed_wait * guess) / (waited[bin] + guessed_wait),
                          kLeastRate / age);
    guess = rates[bin] * age / (age + width);
  }
  return rates;
}

// Scales the rates by what each level of the trait has had beyond what they predict.
void ReuseHazardRates::ApplyTrait(size_t trait, std::vector<ByAge>& rates) const {
  std::array<ByAge, kTraitLevels> seen{};
  std::array<ByAge, kTraitLevels> expected{};
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    const Record& record = records_[kind];
    const uint8_t level = record.traits[trait];
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      seen[level][bin] += record.returns[bin];
      expected[level][bin] += record.waited[bin] * rates[kind][bin];
    }
  }
  std::array<ByAge, kTraitLevels> factors;
  for (size_t level = 0; level < kTraitLevels; ++level) {
    const ByAge seen_near = Smooth(seen[level], kNear);
    const ByAge seen_far = Smooth(seen[level], kFar);
    const ByAge expected_near = Smooth(expected[level], kNear);
    const ByAge expected_far = Smooth(expected[level], kFar);
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      const float far = (seen_far[bin] + kReturnsForTrait) / (expected_far[bin] + kReturnsForTrait);
      factors[level][bin] = (seen_near[bin] + kReturnsForTraitAtAge) /
                            (expected_near[bin] + kReturnsForTraitAtAge / far);
    }
  }
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    const ByAge factor = factors[records_[kind].traits[trait]];
    for (size_t bin = 0; bin < kAgeBins; ++bin) rates[kind][bin] *= factor[bin];
  }
}

}  // namespace kvloft
