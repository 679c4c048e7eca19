// Learns how fast chunks of each kind come back at each age, and from that what they are worth.
// Not thread-safe.
//
// A rate is returns over the time spent waiting, so chunks that have not come back yet count
// correctly. Most kinds are rare. Their rate is therefore taken as that of all chunks times a
// factor for each of their traits, and follows their own record only as far as they have one.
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
using Traits = std::array<uint8_t, kTraits>;  // Each is less than kTraitLevels.

class ReuseHazardRates {
 public:
  Kind KindOf(const Traits& traits);

  // From `time` on, so much more weight waits in the bin, or less if it is negative. A request
  // weighs 1, however many chunks it has: they come back together or not at all.
  void AddWaiting(Kind kind, size_t bin, double weight, Tick time);
  void AddReturn(Kind kind, size_t bin, double weight, Tick time);

  std::shared_ptr<const Forecast> Predict(Tick now);

 private:
  struct Record {
    Traits traits{};
    std::array<double, kAgeBins> waiting{};
    // Until `settled_`, and corrected for the changes of `waiting` since.
    ByAge waited{};
    ByAge returns{};
  };

  void Settle(Tick now);
  ByAge OverallRates() const;
  void ApplyTrait(size_t trait, std::vector<ByAge>& rates) const;

  absl::flat_hash_map<Traits, Kind> kinds_;
  std::vector<Record> records_{1};  // By kind. That of the unknown kind stays empty.
  Tick settled_ = 0;
};

}  // namespace kvloft
