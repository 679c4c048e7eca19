// Fixed-size fields as they lie in memory, one after another: what the stored forms are made of.
#pragma once

#include <xxhash.h>

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <type_traits>

#include "absl/strings/string_view.h"

namespace kvloft {

static_assert(std::endian::native == std::endian::little);

template <typename... Fields>
void PackFields(std::string& bytes, const Fields&... fields) {
  static_assert((std::has_unique_object_representations_v<Fields> && ...));
  (bytes.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
}

// False if the bytes end too soon.
template <typename... Fields>
bool UnpackFields(absl::string_view& bytes, Fields&... fields) {
  if (bytes.size() < (sizeof fields + ...)) return false;
  ((std::memcpy(&fields, bytes.data(), sizeof fields), bytes.remove_prefix(sizeof fields)), ...);
  return true;
}

// Ends a stored form with the checksum of all its bytes.
inline void PackChecksum(std::string& bytes) {
  PackFields(bytes, uint64_t{XXH3_64bits(bytes.data(), bytes.size())});
}

// Takes that checksum off the end. False if it is missing or wrong.
inline bool UnpackChecksum(absl::string_view& bytes) {
  if (bytes.size() < sizeof(uint64_t)) return false;
  absl::string_view end = bytes.substr(bytes.size() - sizeof(uint64_t));
  bytes.remove_suffix(end.size());
  uint64_t checksum = 0;
  return UnpackFields(end, checksum) && checksum == XXH3_64bits(bytes.data(), bytes.size());
}

}  // namespace kvloft
