// The key chain of a prompt, and its packed form on the wire.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "common/id.h"

namespace kvloft {

// One key for each whole chunk of `tokens`. With H the first 16 bytes of SHA-256 and every number
// a little-endian uint32:
//   root   = H("kvloft.key.v1" + salt)
//   key[i] = H(key[i - 1] or root + chunk_tokens + the chunk's tokens)
std::vector<Key> ChainKeys(absl::Span<const uint32_t> tokens, uint32_t chunk_tokens,
                           absl::string_view salt = "");

std::string PackKeys(absl::Span<const Key> keys);
absl::StatusOr<std::vector<Key>> UnpackKeys(absl::string_view packed);

}  // namespace kvloft
