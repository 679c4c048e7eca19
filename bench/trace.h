// Request traces in Mooncake's JSON Lines format: one object a line, with `input_length` in tokens
// and `hash_ids`, each of which stands for 512 tokens and all before them.
#pragma once

#include <cstdint>
#include <istream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/id.h"

namespace kvloft::bench {

inline constexpr uint32_t kTraceChunkTokens = 512;

struct Request {
  uint64_t input_tokens = 0;
  // Of the whole chunks only.
  std::vector<uint64_t> chunk_ids;

  friend bool operator==(const Request&, const Request&) = default;
};

// The clients' key chain, with each id as a chunk of two tokens: its low half, then its high half.
std::vector<Key> KeysOf(const Request& request);

// Errors are InvalidArgument and start with "NAME:LINE: " where a line is at fault.
absl::StatusOr<std::vector<Request>> ParseTrace(std::istream& input, const std::string& name);
absl::StatusOr<std::vector<Request>> ReadTrace(const std::string& path);

}  // namespace kvloft::bench
