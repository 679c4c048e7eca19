#include "server/tiers/tier_config.h"

#include "absl/strings/numbers.h"

namespace kvloft {

std::vector<std::string> TierConfig::Texts(const std::string& key) const {
  const auto found = values.find(key);
  return found == values.end() ? std::vector<std::string>() : found->second;
}

std::optional<std::string> TierConfig::Text(const std::string& key) const {
  const std::vector<std::string> texts = Texts(key);
  return texts.empty() ? std::nullopt : std::optional(texts.front());
}

std::optional<absl::Duration> TierConfig::Duration(const std::string& key) const {
  absl::Duration duration;
  if (!absl::ParseDuration(Text(key).value_or(""), &duration)) return std::nullopt;
  return duration;
}

std::optional<int> TierConfig::Count(const std::string& key) const {
  int count = 0;
  if (!absl::SimpleAtoi(Text(key).value_or(""), &count)) return std::nullopt;
  return count;
}

}  // namespace kvloft
