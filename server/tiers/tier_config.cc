#include "server/tiers/tier_config.h"

#include "absl/strings/numbers.h"
#include "common/size.h"

namespace kvloft {

std::vector<std::string> TierConfig::Texts(const std::string& key) const {
  const auto found = values.find(key);
  return found == values.end() ? std::vector<std::string>() : found->second;
}

std::optional<std::string> TierConfig::Text(const std::string& key) const {
  const std::vector<std::string> texts = Texts(key);
  return texts.empty() ? std::nullopt : std::optional(texts.front());
}

std::optional<uint64_t> TierConfig::Size(const std::string& key) const {
  const absl::StatusOr<uint64_t> parsed = ParseSize(Text(key).value_or(""));
  return parsed.ok() ? std::optional(*parsed) : std::nullopt;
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

std::optional<bool> TierConfig::Switch(const std::string& key) const {
  const std::optional<std::string> text = Text(key);
  return text ? std::optional(*text == "true") : std::nullopt;
}

}  // namespace kvloft
