// Request traces in Mooncake's JSON Lines format. Each line is an object with `input_length`, in
// tokens, and `hash_ids`. Each id stands for 512 tokens and all tokens before them. `output_length`
// is optional.
#pragma once

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/id.h"

namespace kvloft {

inline constexpr uint32_t kTraceChunkTokens = 512;

struct TraceRequest {
  uint64_t input_tokens = 0;
  // The ids of the whole chunks. A partial last chunk is left out.
  std::vector<uint64_t> chunk_ids;
  uint64_t output_tokens = 0;

  friend bool operator==(const TraceRequest&, const TraceRequest&) = default;
};

// Returns the keys that a client would compute if each id were a chunk of two tokens: its low half,
// then its high half.
std::vector<Key> KeysOf(const TraceRequest& request);

// Returns a hash for each whole chunk, of its id and all ids before it. This is far cheaper than
// KeysOf.
std::vector<uint64_t> HashesOf(const TraceRequest& request);

// One step of that hash chain, using the SplitMix64 finaliser. It gives the same result on every
// machine.
constexpr uint64_t ChainHash(uint64_t before, uint64_t next) {
  uint64_t hash = before * 0xD6E8FEB86659FD93 + next + 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9;
  hash = (hash ^ hash >> 27) * 0x94D049BB133111EB;
  return hash ^ hash >> 31;
}

// The prefix of a request that a cache of unlimited size would hit.
struct Reuse {
  uint32_t chunks = 0;
  // How many requests ago the last of those chunks was first seen, or last ended a hit.
  uint32_t distance = 0;
};
// Returns one entry for each request.
std::vector<Reuse> FindReuse(absl::Span<const TraceRequest> trace);

// Errors are InvalidArgument, and start with "NAME:LINE: " where a line is at fault. If
// `size_bytes` is given, a progress bar is shown.
absl::StatusOr<std::vector<TraceRequest>> ParseTrace(std::FILE* file, const std::string& name,
                                                     uint64_t size_bytes = 0);
// Opens the file and parses it, with a progress bar.
absl::StatusOr<std::vector<TraceRequest>> ReadTrace(const std::string& path);

}  // namespace kvloft
