// The eviction policies by name. docs/eviction.md compares them.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "absl/strings/string_view.h"

namespace kvloft {

enum class Policy : uint8_t { kAdaptive, kLru, kArc };

inline constexpr std::array<const char*, 3> kPolicyNames = {"adaptive", "lru", "arc"};

constexpr const char* NameOf(Policy policy) { return kPolicyNames[static_cast<size_t>(policy)]; }

inline std::optional<Policy> PolicyNamed(absl::string_view name) {
  for (size_t i = 0; i < kPolicyNames.size(); ++i) {
    if (name == kPolicyNames[i]) return static_cast<Policy>(i);
  }
  return std::nullopt;
}

}  // namespace kvloft
