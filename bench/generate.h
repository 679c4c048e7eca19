// Generates a synthetic trace of conversations, in which each turn repeats all the turns before it.
#pragma once

#include <cstdint>
#include <ostream>

namespace kvloft::bench {

struct Workload {
  uint64_t seed = 1;
  uint32_t conversations = 32;
  uint32_t turns = 8;
};

// Equal workloads give equal bytes, on every machine.
void GenerateTrace(const Workload& workload, std::ostream& output);

}  // namespace kvloft::bench
