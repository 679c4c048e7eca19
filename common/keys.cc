#include "common/keys.h"

#include <bit>

#include "common/status.h"

namespace kvloft {

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(Key) == kIdBytes);

std::vector<Key> ChainKeys(absl::Span<const uint32_t> tokens, uint32_t chunk_tokens,
                           absl::string_view salt) {
  std::vector<Key> keys;
  Key parent = Key::Digest(absl::StrCat("kvloft.key.v1", salt));
  std::string input;
  for (; chunk_tokens > 0 && tokens.size() >= chunk_tokens; tokens.remove_prefix(chunk_tokens)) {
    input.assign(parent.bytes.data(), kIdBytes);
    input.append(reinterpret_cast<const char*>(&chunk_tokens), sizeof chunk_tokens);
    input.append(reinterpret_cast<const char*>(tokens.data()), chunk_tokens * sizeof(uint32_t));
    parent = keys.emplace_back(Key::Digest(input));
  }
  return keys;
}

std::string PackKeys(absl::Span<const Key> keys) {
  if (keys.empty()) return {};
  return {reinterpret_cast<const char*>(keys.data()), keys.size() * kIdBytes};
}

absl::StatusOr<std::vector<Key>> UnpackKeys(absl::string_view packed) {
  if (packed.size() % kIdBytes != 0) {
    return InvalidArgument("keys is ", packed.size(), " bytes long; each key takes exactly ",
                           kIdBytes);
  }
  std::vector<Key> keys(packed.size() / kIdBytes);
  if (!keys.empty()) std::memcpy(static_cast<void*>(keys.data()), packed.data(), packed.size());
  return keys;
}

}  // namespace kvloft
