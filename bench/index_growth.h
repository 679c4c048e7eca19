// What the structures that grow with a tier cost as they grow, apart from any wait for a core.
#pragma once

#include <cstdint>
#include <vector>

namespace kvloft::bench {

// Stores prompts of `keys` chunks in an arena, a forecaster and an admission of the daemon's own
// kind, until the arena has all `prompts` and a tenth of them have been replaced. Returns this
// thread's CPU seconds for each, which no lock that the daemon takes for them is held longer than.
std::vector<double> TimeIndexGrowth(uint32_t prompts, uint32_t keys);

}  // namespace kvloft::bench
