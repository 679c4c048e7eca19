// Estimates the hazard rate of reuse for each kind of request at each age, and derives the forecast
// of hit densities from it. Not thread-safe.
//
// As in survival analysis, a rate is the number of reuses (returns) divided by the exposure, which
// is the time spent waiting for one. So chunks that have not been reused yet count correctly, as
// censored observations.
//
// Most kinds are too rare for an estimate of their own. A kind's prior is therefore the overall
// rate times a factor for each of its traits, as in a proportional hazards model. The estimate
// moves from the prior towards the kind's own record as that record grows.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/policy/forecast.h"

namespace kvloft {

inline constexpr size_t kTraits = 5;
inline constexpr uint8_t kTraitLevels = 11;
// A request's level in each trait. Every level is less than kTraitLevels.
using Traits = std::array<uint8_t, kTraits>;

class ReuseHazardRates {
 public:
  Kind KindOf(const Traits& traits);

  // Adds `weight`, which may be negative, to what waits for reuse in the age bin from `time` on. A
  // request weighs 1 however many chunks it has, because its chunks are not independent samples.
  void AddWaiting(Kind kind, size_t bin, double weight, Tick time);
  // Records that `weight` in the age bin was reused, and so waits no longer.
  void AddReturn(Kind kind, size_t bin, double weight, Tick time);

  std::shared_ptr<const Forecast> Predict(Tick now);

 private:
  struct Record {
    Traits traits{};
    std::array<double, kAgeBins> waiting{};
    // The exposure up to `accrued_until_`. AddWaiting corrects it in advance for the changes of
    // `waiting` since then, so that Accrue can treat `waiting` as constant.
    ByAge exposure{};
    ByAge returns{};
  };

  void Accrue(Tick now);
  ByAge OverallRates() const;
  void ApplyTrait(size_t trait, std::vector<ByAge>& rates) const;

  absl::flat_hash_map<Traits, Kind> kinds_;
  // There is one record for each kind. That of the unknown kind stays empty.
  std::vector<Record> records_{1};
  Tick accrued_until_ = 0;
};

}  // namespace kvloft
