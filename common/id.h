// Sixteen-byte names. Each kind is a type of its own.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/string_view.h"

namespace kvloft {

inline constexpr size_t kIdBytes = 16;
using IdBytes = std::array<char, kIdBytes>;

// Unguessable bytes.
IdBytes RandomIdBytes();
// The first half of the SHA-256 of `data`.
IdBytes DigestIdBytes(absl::string_view data);

template <typename Tag>
struct Id {
  IdBytes bytes{};

  static Id Random() { return {RandomIdBytes()}; }
  static Id Digest(absl::string_view data) { return {DigestIdBytes(data)}; }
  // Nothing unless `raw` is 16 bytes long.
  static std::optional<Id> FromBytes(absl::string_view raw) {
    if (raw.size() != kIdBytes) return std::nullopt;
    Id id;
    std::memcpy(id.bytes.data(), raw.data(), kIdBytes);
    return id;
  }

  absl::string_view view() const { return {bytes.data(), kIdBytes}; }
  std::string Hex() const { return absl::BytesToHexString(view()); }

  friend bool operator==(const Id& a, const Id& b) {
    return std::memcmp(a.bytes.data(), b.bytes.data(), kIdBytes) == 0;
  }
  template <typename H>
  friend H AbslHashValue(H state, const Id& id) {
    return H::combine_contiguous(std::move(state), id.bytes.data(), kIdBytes);
  }
};

using Key = Id<struct KeyTag>;
using NamespaceId = Id<struct NamespaceTag>;
using AttachmentId = Id<struct AttachmentTag>;
using LeaseId = Id<struct LeaseTag>;
using BootId = Id<struct BootTag>;

}  // namespace kvloft
