// `kvloft-bench contend`: lets `./dev bench` interleave the C++ client and the hardware's limits
// with other systems. It prints "ready". Each line of its input then names a move, which it makes
// and answers with the seconds taken. A move that this machine cannot make is an error.
#pragma once

#include <cstdint>
#include <iosfwd>

#include "absl/status/status.h"
#include "bench/trials.h"

namespace kvloft::bench {

struct ContendOptions {
  Machine machine;
  uint32_t layers = 36;
  uint64_t block_bytes = 65536;  // The size of a block in one layer.
  uint32_t blocks_per_chunk = 1;
  uint32_t chunks = 64;
};

absl::Status Contend(const ContendOptions& options, std::istream& input, std::ostream& output);

}  // namespace kvloft::bench
