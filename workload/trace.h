// Request traces in Mooncake's JSON Lines format: one object a line, with `input_length` in tokens
// and `hash_ids`, each of which stands for 512 tokens and all before them. `output_length` may
// be absent.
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
  // Of the whole chunks only.
  std::vector<uint64_t> chunk_ids;
  uint64_t output_tokens = 0;

  friend bool operator==(const TraceRequest&, const TraceRequest&) = default;
};

// The clients' key chain, with each id as a chunk of two tokens: its low half, then its high half.
std::vector<Key> KeysOf(const TraceRequest& request);

// A hash for each whole chunk, of its id and all before it. Far cheaper than keys.
std::vector<uint64_t> HashesOf(const TraceRequest& request);

// One step of such a chain. It is the same on every machine.
constexpr uint64_t ChainHash(uint64_t before, uint64_t next) {
  uint64_t hash = before * 0xD6E8FEB86659FD93 + next + 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9;
  hash = (hash ^ hash >> 27) * 0x94D049BB133111EB;
  return hash ^ hash >> 31;
}

// What a cache without bounds would find of a request.
struct Reuse {
  uint32_t chunks = 0;
  uint32_t distance = 0;  // How many requests ago the last of them came, or ended a hit.
};
// One for each request.
std::vector<Reuse> FindReuse(absl::Span<const TraceRequest> trace);

// Errors are InvalidArgument and start with "NAME:LINE: " where a line is at fault.
absl::StatusOr<std::vector<TraceRequest>> ParseTrace(std::FILE* file, const std::string& name,
                                                     uint64_t size_bytes = 0);
// Shows a progress bar.
absl::StatusOr<std::vector<TraceRequest>> ReadTrace(const std::string& path);

}  // namespace kvloft
