// Measures the CPU cost of the data structures that grow with a tier, leaving out any wait for a
// core.
#pragma once

#include <cstdint>
#include <vector>

namespace kvloft::bench {

// Stores prompts of `keys` chunks in the daemon's own Arena, ReusePredictor and Admission, until
// the arena holds all `prompts` and a tenth of them have been replaced. Returns this thread's CPU
// seconds for each store, which bounds how long the daemon holds any lock for it.
std::vector<double> TimeIndexGrowth(uint32_t prompts, uint32_t keys);

}  // namespace kvloft::bench
