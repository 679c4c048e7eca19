#include "server/policy/reuse_hazard_rates.h"

#include <algorithm>
#include <cmath>

namespace kvloft {
namespace {

// Observations decay exponentially. The half-life is kHalfLifeTicks plus kHalfLifeAges times the
// bin's age, because reuse at a great age takes longer to observe.
constexpr double kHalfLifeTicks = 1024;
constexpr double kHalfLifeAges = 4;

// These are the pseudo-counts of the priors: this many observed requests or reuses weigh as much as
// the prior does.
constexpr float kPriorRequestsOfAge = 4;
constexpr float kPriorReturnsOfTrait = 2;
constexpr float kPriorReturnsOfTraitAtAge = 4;
constexpr float kPriorReturnsOfKind = 16;

// These are the decay factors of two smoothing kernels. The narrow one takes in the neighbouring
// bins, and the wide one nearly all ages.
constexpr float kNarrowKernel = 0.5;
constexpr float kWideKernel = 0.9;

// Both rates are divided by the age. The minimum makes the order LRU where nothing is ever reused.
constexpr float kFirstPriorRate = 0.1;
constexpr float kMinRate = 1e-4;

// A smaller value is rounding error, and would decay into subnormal numbers, which are slow.
constexpr float kNegligible = 1e-6;

float Decayed(double value, float factor) { return value < kNegligible ? 0 : value * factor; }

// Smooths with a two-sided exponential kernel: adds to each bin all the others, each weighted by
// `decay` to the power of its distance.
ByAge Smooth(ByAge values, float decay) {
  for (float& value : values) value += kNegligible;
  for (size_t bin = 1; bin < kAgeBins; ++bin) values[bin] += decay * values[bin - 1];
  for (size_t bin = kAgeBins - 1; bin-- > 0;) {
    values[bin] = values[bin] * (1 - decay * decay) + decay * values[bin + 1];
  }
  return values;
}

// Turns hazard rates into hit densities. The density at an age is the most hits for each tick held
// that any later time of eviction yields, which is the Gittins index. So a chunk that is unlikely
// to be reused now still ranks high if it is likely to be reused soon.
ByAge HitDensitiesOf(const ByAge& rates) {
  struct Interval {
    float hits;
    float ticks;
    float survival;
  };
  // This stack divides the later ages into intervals of falling density, with the nearest on top.
  // An interval absorbs the next while that raises its density, as in the pool-adjacent-violators
  // algorithm.
  std::array<Interval, kAgeBins> later;
  size_t count = 0;
  ByAge densities;
  for (size_t bin = kAgeBins; bin-- > 0;) {
    const float exponent = rates[bin] * static_cast<float>(WidthOf(bin));
    // `hits` approximates 1 - exp(-exponent), the probability of a reuse within the bin.
    const float growth = exponent * (1 + exponent / 2);
    const float hits = growth / (1 + growth);
    Interval interval{hits, hits / rates[bin], 1 - hits};
    while (count > 0 &&
           later[count - 1].hits * interval.ticks > interval.hits * later[count - 1].ticks) {
      const Interval& next = later[--count];
      interval.hits += interval.survival * next.hits;
      interval.ticks += interval.survival * next.ticks;
      interval.survival *= next.survival;
    }
    later[count++] = interval;
    densities[bin] = interval.hits / interval.ticks;
  }
  return densities;
}

}  // namespace

Kind ReuseHazardRates::KindOf(const Traits& traits) {
  const auto [found, added] = kinds_.try_emplace(traits, records_.size());
  if (added) records_.push_back({.traits = traits});
  return found->second;
}

void ReuseHazardRates::AddWaiting(Kind kind, size_t bin, double weight, Tick time) {
  records_[kind].waiting[bin] += weight;
  records_[kind].exposure[bin] -= weight * static_cast<double>(time - accrued_until_);
}

void ReuseHazardRates::AddReturn(Kind kind, size_t bin, double weight, Tick time) {
  AddWaiting(kind, bin, -weight, time);
  records_[kind].returns[bin] += weight;
}

std::shared_ptr<const Forecast> ReuseHazardRates::Predict(Tick now) {
  Accrue(now);
  const ByAge overall = OverallRates();
  std::vector<ByAge> rates(records_.size(), overall);
  for (size_t trait = 0; trait < kTraits; ++trait) ApplyTrait(trait, rates);
  rates[kUnknownKind] = overall;
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    ByAge expected;
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      expected[bin] = records_[kind].exposure[bin] * rates[kind][bin];
    }
    expected = Smooth(expected, kNarrowKernel);
    const ByAge seen = Smooth(records_[kind].returns, kNarrowKernel);
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      rates[kind][bin] *= (seen[bin] + kPriorReturnsOfKind) / (expected[bin] + kPriorReturnsOfKind);
    }
    rates[kind] = HitDensitiesOf(rates[kind]);
  }
  return std::make_shared<const Forecast>(Forecast{std::move(rates)});
}

void ReuseHazardRates::Accrue(Tick now) {
  const auto ticks = static_cast<double>(now - accrued_until_);
  accrued_until_ = now;
  ByAge factor;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    factor[bin] = std::exp2(-ticks / (kHalfLifeTicks + kHalfLifeAges * FirstAgeOf(bin)));
  }
  for (Record& record : records_) {
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      record.exposure[bin] =
          Decayed(record.exposure[bin] + record.waiting[bin] * ticks, factor[bin]);
      record.returns[bin] = Decayed(record.returns[bin], factor[bin]);
    }
  }
}

// Returns the rates of all kinds together. A bin's prior is the rate of the bin before, lowered in
// inverse proportion to the age. So where there are no observations, the order is LRU.
ByAge ReuseHazardRates::OverallRates() const {
  ByAge returns{};
  ByAge exposure{};
  for (const Record& record : records_) {
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      returns[bin] += record.returns[bin];
      exposure[bin] += record.exposure[bin];
    }
  }
  ByAge rates;
  float prior = kFirstPriorRate;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    const auto age = static_cast<float>(FirstAgeOf(bin) + 1);
    const auto width = static_cast<float>(WidthOf(bin));
    const float prior_exposure = kPriorRequestsOfAge * width;
    rates[bin] = std::max(
        (returns[bin] + prior_exposure * prior) / (exposure[bin] + prior_exposure), kMinRate / age);
    prior = rates[bin] * age / (age + width);
  }
  return rates;
}

// Multiplies each kind's rates by the ratio of observed to expected reuses at its level of the
// trait.
void ReuseHazardRates::ApplyTrait(size_t trait, std::vector<ByAge>& rates) const {
  std::array<ByAge, kTraitLevels> seen{};
  std::array<ByAge, kTraitLevels> expected{};
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    const Record& record = records_[kind];
    const uint8_t level = record.traits[trait];
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      seen[level][bin] += record.returns[bin];
      expected[level][bin] += record.exposure[bin] * rates[kind][bin];
    }
  }
  std::array<ByAge, kTraitLevels> factors;
  for (size_t level = 0; level < kTraitLevels; ++level) {
    const ByAge seen_near = Smooth(seen[level], kNarrowKernel);
    const ByAge seen_far = Smooth(seen[level], kWideKernel);
    const ByAge expected_near = Smooth(expected[level], kNarrowKernel);
    const ByAge expected_far = Smooth(expected[level], kWideKernel);
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      const float far =
          (seen_far[bin] + kPriorReturnsOfTrait) / (expected_far[bin] + kPriorReturnsOfTrait);
      factors[level][bin] = (seen_near[bin] + kPriorReturnsOfTraitAtAge) /
                            (expected_near[bin] + kPriorReturnsOfTraitAtAge / far);
    }
  }
  for (size_t kind = 0; kind < records_.size(); ++kind) {
    const ByAge factor = factors[records_[kind].traits[trait]];
    for (size_t bin = 0; bin < kAgeBins; ++bin) rates[kind][bin] *= factor[bin];
  }
}

}  // namespace kvloft
