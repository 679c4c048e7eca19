// What a chunk is worth, by the kind of request that last used it and by how long ago that was.
// A Forecast never changes once it is shared, so any thread may read it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace kvloft {

// Time is counted in requests. A cache ages only as requests come, so an idle night, a burst and a
// replay at any speed all teach the same.
using Tick = uint64_t;

// Two bins for each doubling of age. The last has no end.
inline constexpr size_t kAgeBins = 44;
using ByAge = std::array<float, kAgeBins>;

constexpr size_t AgeBin(Tick age) {
  if (age < 4) return age;
  const size_t shift = std::bit_width(age) - 2;
  return std::min<size_t>(2 * shift + (age >> shift), kAgeBins - 1);
}

constexpr Tick FirstAgeOf(size_t bin) { return bin < 4 ? bin : (2 + bin % 2) << (bin / 2 - 1); }
constexpr Tick WidthOf(size_t bin) { return FirstAgeOf(bin + 1) - FirstAgeOf(bin); }

// Stands for the requests that have the same traits. The unknown kind is an average of them all.
using Kind = uint16_t;
inline constexpr Kind kUnknownKind = 0;

struct Forecast {
  // Expected hits for each tick that the chunk is kept.
  float Worth(Kind kind, Tick age) const {
    const ByAge& row = worth[kind < worth.size() ? kind : kUnknownKind];
    const size_t bin = AgeBin(age);
    if (bin == kAgeBins - 1) return row[bin];
    const float part = static_cast<float>(age - FirstAgeOf(bin)) / static_cast<float>(WidthOf(bin));
    return row[bin] + (row[bin + 1] - row[bin]) * part;
  }

  std::vector<ByAge> worth;  // By kind, at the first age of each bin.
};

// What the tiers are told when a request uses a chain.
struct Access {
  // The same for a request's lookup and all its stores. Neither 0 nor UINT32_MAX.
  uint32_t request = 1;
  Tick time = 0;
  // Other conversations use the chunks before this position too.
  uint32_t shared_end = 0;
  Kind shared_kind = kUnknownKind;
  Kind own_kind = kUnknownKind;
  // The chain leaves the end of this earlier request's behind, which makes that another kind.
  uint32_t abandoned_request = 0;
  Kind abandoned_kind = kUnknownKind;
  std::shared_ptr<const Forecast> forecast;  // Null until something has been learned.
  // The tag of its tenant. Each has a time, requests and kinds of its own.
  uint64_t tenant = 0;
};

}  // namespace kvloft
