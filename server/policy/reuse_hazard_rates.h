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
//
// What becomes known of a request later, such as how its answer ended, makes it a variant of its
// kind. It still counts for that kind, whose rates therefore hold for requests of which nothing
// more is known yet. A variant's prior is its kind's rate times a factor for the news.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/policy/change_detector.h"
#include "server/policy/forecast.h"

namespace kvloft {

inline constexpr size_t kTraits = 5;
inline constexpr uint8_t kTraitLevels = 14;
// A request's level in each trait. Every level is less than kTraitLevels.
using Traits = std::array<uint8_t, kTraits>;

// What may become known of a request after its lookup.
enum class News : uint8_t { kStopped, kCalledTool, kCutOff, kAborted, kSuperseded };
inline constexpr size_t kNews = 5;

class ReuseHazardRates {
 public:
  Kind KindOf(const Traits& traits);
  // If `kind` is a variant already, the news replaces its own. Once there are too many variants, a
  // new one is the plain kind.
  Kind VariantOf(Kind kind, News news);

  // Adds `weight`, which may be negative, to what waits for reuse in the age bin from `time` on. A
  // request weighs 1 however many chunks it has, because its chunks are not independent samples.
  void AddWaiting(Kind kind, size_t bin, double weight, Tick time);
  // Records that `weight` in the age bin was reused, and so waits no longer.
  void AddReturn(Kind kind, size_t bin, double weight, Tick time);

  // Call it once in each tick. It returns a new forecast if one is due, and otherwise null.
  std::shared_ptr<const Forecast> EndTick(Tick now);

 private:
  struct Record {
    Traits traits{};
    // For a variant, these are the kind that it varies and the news.
    Kind plain = kUnknownKind;
    News news{};
    // For a plain kind, these are its variants, where they exist.
    std::array<Kind, kNews> variants{};
    std::array<double, kAgeBins> waiting{};
    // The exposure up to `accrued_until_`. AddWaiting corrects it in advance for the changes of
    // `waiting` since then, so that Accrue can treat `waiting` as constant.
    ByAge exposure{};
    ByAge returns{};
    // The hazard rates of the latest forecast.
    ByAge rates{};
  };

  std::shared_ptr<const Forecast> Predict();
  void Accrue(Tick now, float kept);
  ByAge OverallRates() const;
  void ApplyTrait(size_t trait);
  void ApplyNews();
  static void ApplyOwnRecord(Record& record);

  absl::flat_hash_map<Traits, Kind> kinds_;
  // There is one record for each kind. That of the unknown kind stays empty.
  std::vector<Record> records_{1};
  std::vector<Kind> plain_kinds_;
  std::vector<Kind> variants_;
  Tick accrued_until_ = 0;
  // The reuses that the latest forecast expects in a tick, of all that waits in each bin.
  ByAge expected_{};
  ChangeDetector detector_;
  uint32_t changes_ = 0;
};

}  // namespace kvloft
