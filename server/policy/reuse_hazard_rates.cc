#include "server/policy/reuse_hazard_rates.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace kvloft {
namespace {

// Forecasts are made this often. With many kinds they are rarer, which bounds their cost for each
// request.
constexpr Tick kFirstForecastTick = 64;
constexpr Tick kMinTicksPerForecast = 32;
constexpr size_t kKindsPerTick = 24;
constexpr size_t kMaxVariants = 2048;

// The traits are correlated, so their factors are fitted in turn more than once, as in backfitting.
constexpr int kFittingRounds = 2;

// A change of the traffic leaves this share of the observations.
constexpr float kKeptAfterChange = 0.1;

// Observations decay exponentially. The half-life is kHalfLifeTicks plus kHalfLifeAges times the
// bin's age, because reuse at a great age takes longer to observe.
constexpr double kHalfLifeTicks = 2048;
constexpr double kHalfLifeAges = 2;

// These are the pseudo-counts of the priors: this many observed requests or reuses weigh as much as
// the prior does.
constexpr float kPriorRequestsOfAge = 4;
constexpr float kPriorReturnsOfTrait = 5;
constexpr float kPriorReturnsOfTraitAtAge = 4;
constexpr float kPriorReturnsOfKind = 16;

// These are the decay factors of two smoothing kernels. The narrow one takes in the neighbouring
// bins, and the wide one nearly all ages.
constexpr float kNarrowKernel = 0.6;
constexpr float kWideKernel = 0.9;

// These rates are divided by the age. The minimum makes the order LRU where nothing is ever reused.
constexpr float kFirstPriorRate = 0.1;
constexpr float kMinRate = 1e-4;
// The fit has a far lower minimum. Otherwise the traits' factors would work against the minimum at
// the ages that have been observed, and so favour the oldest chunks.
constexpr float kMinFittedRate = 1e-8;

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

// Compares the reuses of a group of kinds with those that the kinds' rates predict.
class Tally {
 public:
  // The arguments are copies, so that the compiler can vectorize the loop.
  void Add(ByAge returns, ByAge exposure, ByAge rates) {
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      seen_[bin] += returns[bin];
      expected_[bin] += exposure[bin] * rates[bin];
    }
  }

  // Returns the smoothed ratio of the two at each age. Its prior is the ratio over all ages.
  ByAge Factors() const {
    const ByAge seen_near = Smooth(seen_, kNarrowKernel);
    const ByAge seen_far = Smooth(seen_, kWideKernel);
    const ByAge expected_near = Smooth(expected_, kNarrowKernel);
    const ByAge expected_far = Smooth(expected_, kWideKernel);
    ByAge factors;
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      const float far =
          (seen_far[bin] + kPriorReturnsOfTrait) / (expected_far[bin] + kPriorReturnsOfTrait);
      factors[bin] = (seen_near[bin] + kPriorReturnsOfTraitAtAge) /
                     (expected_near[bin] + kPriorReturnsOfTraitAtAge / far);
    }
    return factors;
  }

 private:
  ByAge seen_{};
  ByAge expected_{};
};

void Multiply(ByAge& rates, ByAge factors) {
  for (size_t bin = 0; bin < kAgeBins; ++bin) rates[bin] *= factors[bin];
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
    const float rate = std::max(rates[bin], kMinRate / static_cast<float>(FirstAgeOf(bin) + 1));
    const float exponent = rate * static_cast<float>(WidthOf(bin));
    // `hits` approximates 1 - exp(-exponent), the probability of a reuse within the bin.
    const float growth = exponent * (1 + exponent / 2);
    const float hits = growth / (1 + growth);
    Interval interval{hits, hits / rate, 1 - hits};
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
  if (added) {
    plain_kinds_.push_back(found->second);
    records_.push_back({.traits = traits, .rates = records_[kUnknownKind].rates});
  }
  return found->second;
}

Kind ReuseHazardRates::VariantOf(Kind kind, News news) {
  const Kind plain = records_[kind].plain != kUnknownKind ? records_[kind].plain : kind;
  Kind& variant = records_[plain].variants[static_cast<size_t>(news)];
  if (variant != kUnknownKind) return variant;
  if (variants_.size() == kMaxVariants) return plain;
  variant = records_.size();
  variants_.push_back(variant);
  records_.push_back({.plain = plain, .news = news});
  return variants_.back();
}

void ReuseHazardRates::AddWaiting(Kind kind, size_t bin, double weight, Tick time) {
  Record& record = records_[kind];
  record.waiting[bin] += weight;
  record.exposure[bin] -= weight * static_cast<double>(time - accrued_until_);
  if (record.plain != kUnknownKind) return AddWaiting(record.plain, bin, weight, time);
  expected_[bin] += weight * record.rates[bin];
}

void ReuseHazardRates::AddReturn(Kind kind, size_t bin, double weight, Tick time) {
  AddWaiting(kind, bin, -weight, time);
  for (const Kind counted : {kind, records_[kind].plain}) {
    if (counted == kUnknownKind) continue;
    Record& record = records_[counted];
    record.returns[bin] += weight;
    // The tick of the reuse is exposure too. In a narrow bin it is all that there is.
    record.exposure[bin] += weight;
    if (record.plain != kUnknownKind) continue;
    detector_.AddReuses(bin, weight);
    detector_.AddExpected(bin, weight * record.rates[bin]);
  }
}

std::shared_ptr<const Forecast> ReuseHazardRates::EndTick(Tick now) {
  const bool changed = detector_.EndTick(expected_);
  const Tick interval = std::max<Tick>(kMinTicksPerForecast, records_.size() / kKindsPerTick);
  if (now < kFirstForecastTick || (!changed && now - accrued_until_ < interval)) return nullptr;
  changes_ += changed ? 1 : 0;
  Accrue(now, changed ? kKeptAfterChange : 1);
  return Predict();
}

std::shared_ptr<const Forecast> ReuseHazardRates::Predict() {
  const ByAge overall = OverallRates();
  for (Record& record : records_) record.rates = overall;
  for (int round = 0; round < kFittingRounds; ++round) {
    for (size_t trait = 0; trait < kTraits; ++trait) ApplyTrait(trait);
  }
  expected_ = {};
  for (const Kind kind : plain_kinds_) {
    Record& record = records_[kind];
    ApplyOwnRecord(record);
    for (size_t bin = 0; bin < kAgeBins; ++bin) {
      expected_[bin] += static_cast<float>(record.waiting[bin]) * record.rates[bin];
    }
  }
  ApplyNews();
  Forecast forecast{.changes = changes_};
  forecast.worth.reserve(records_.size());
  for (const Record& record : records_) forecast.worth.push_back(HitDensitiesOf(record.rates));
  return std::make_shared<const Forecast>(std::move(forecast));
}

// Brings the exposure up to now, and decays the observations. Only the share `kept` of them stays.
void ReuseHazardRates::Accrue(Tick now, float kept) {
  const auto ticks = static_cast<double>(now - accrued_until_);
  accrued_until_ = now;
  ByAge factor;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    factor[bin] = kept * std::exp2(-ticks / (kHalfLifeTicks + kHalfLifeAges * FirstAgeOf(bin)));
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
  for (const Kind kind : plain_kinds_) {
    const Record& record = records_[kind];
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
    rates[bin] =
        std::max((returns[bin] + prior_exposure * prior) / (exposure[bin] + prior_exposure),
                 kMinFittedRate / age);
    prior = rates[bin] * age / (age + width);
  }
  return rates;
}

// Multiplies each kind's rates by the ratio of observed to expected reuses at its level of the
// trait.
void ReuseHazardRates::ApplyTrait(size_t trait) {
  std::array<Tally, kTraitLevels> tallies;
  std::array<bool, kTraitLevels> occurs{};
  for (const Kind kind : plain_kinds_) {
    const Record& record = records_[kind];
    tallies[record.traits[trait]].Add(record.returns, record.exposure, record.rates);
    occurs[record.traits[trait]] = true;
  }
  std::array<ByAge, kTraitLevels> factors;
  for (size_t level = 0; level < kTraitLevels; ++level) {
    if (occurs[level]) factors[level] = tallies[level].Factors();
  }
  for (const Kind kind : plain_kinds_) {
    Multiply(records_[kind].rates, factors[records_[kind].traits[trait]]);
  }
}

// Gives each variant the rates of its plain kind, times the ratio of observed to expected reuses
// after its news.
void ReuseHazardRates::ApplyNews() {
  std::array<Tally, kNews> tallies;
  for (const Kind kind : variants_) {
    Record& record = records_[kind];
    record.rates = records_[record.plain].rates;
    tallies[static_cast<size_t>(record.news)].Add(record.returns, record.exposure, record.rates);
  }
  std::array<ByAge, kNews> factors;
  std::ranges::transform(tallies, factors.begin(), &Tally::Factors);
  for (const Kind kind : variants_) {
    Multiply(records_[kind].rates, factors[static_cast<size_t>(records_[kind].news)]);
  }
}

// Moves a kind's rates from what its traits predict towards what it has shown itself. It has
// too few observations for more than one factor over all ages.
void ReuseHazardRates::ApplyOwnRecord(Record& record) {
  float seen = kPriorReturnsOfKind;
  float expected = kPriorReturnsOfKind;
  for (size_t bin = 0; bin < kAgeBins; ++bin) {
    seen += record.returns[bin];
    expected += record.exposure[bin] * record.rates[bin];
  }
  for (float& rate : record.rates) rate *= seen / expected;
}

}  // namespace kvloft
