// Fixed-size fields as they lie in memory, one after another: what the stored forms are made of.
#pragma once

#include <bit>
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

}  // namespace kvloft
