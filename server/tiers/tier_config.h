// The settings of one secondary tier, after they have been judged.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "server/core/volume.h"
#include "server/policy/policy.h"

namespace kvloft {

struct TierType;

struct TierConfig {
  // The values of the type's own keys, by their kind. Nothing for a key that was not given.
  std::vector<std::string> Texts(const std::string& key) const;
  std::optional<std::string> Text(const std::string& key) const;
  std::optional<absl::Duration> Duration(const std::string& key) const;
  std::optional<int> Count(const std::string& key) const;

  const TierType* type = nullptr;
  std::string name;
  std::optional<uint64_t> size_bytes;
  bool read_only = false;
  absl::Duration timeout = absl::InfiniteDuration();
  bool admit_all = false;
  std::optional<uint64_t> write_budget_bytes;  // A day.
  Policy policy = Policy::kAdaptive;           // The daemon's.
  // The type's own keys, with each value in one spelling.
  std::map<std::string, std::vector<std::string>> values;
  FormerVolumes former_volumes = NoFormerVolumes;
};

}  // namespace kvloft
