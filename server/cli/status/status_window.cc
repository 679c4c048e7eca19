#include "server/cli/status/status_window.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>

#include "server/cli/status/status_table.h"

namespace kvloft {
namespace {

constexpr std::array kDaemonCounts = {"lookup_tokens",     "hit_tokens",      "missed_tokens",
                                      "_lookup_durations", "_load_durations", "_store_durations"};
constexpr std::array kTierCounts = {
    "hit_tokens",       "read_bytes",        "written_bytes", "dropped_chunks", "_read_durations",
    "_write_durations", "checksum_failures", "io_errors",     "timeouts",       "breaker_trips"};

// Subtracts a count, or each count of a list or map. Returns false if any count has decreased.
bool SubtractCounts(nlohmann::json& later, const nlohmann::json& earlier) {
  if (later.size() != earlier.size()) return false;
  // nlohmann::json iterates over a plain number as a list of one.
  auto before = earlier.begin();
  for (nlohmann::json& count : later) {
    const auto from = (before++)->get<uint64_t>();
    if (count.get<uint64_t>() < from) return false;
    count = count.get<uint64_t>() - from;
  }
  return true;
}

bool SubtractFields(nlohmann::json& later, const nlohmann::json& earlier, const auto& names) {
  return std::ranges::all_of(
      names, [&](const char* name) { return SubtractCounts(later.at(name), earlier.at(name)); });
}

// Returns nothing if the two readings cannot come from the same process.
std::optional<std::string> CountsBetween(const std::string& earlier_json,
                                         const std::string& later_json) {
  const auto earlier = nlohmann::json::parse(earlier_json);
  auto later = nlohmann::json::parse(later_json);
  if (!SubtractFields(later, earlier, kDaemonCounts)) return std::nullopt;
  nlohmann::json& tiers = later.at("tiers");
  if (tiers.size() != earlier.at("tiers").size()) return std::nullopt;
  for (size_t i = 0; i < tiers.size(); ++i) {
    if (!SubtractFields(tiers.at(i), earlier.at("tiers").at(i), kTierCounts)) return std::nullopt;
  }
  return later.dump();
}

}  // namespace

absl::StatusOr<RecentStatus> StatusWindow::Add(const std::string& status_json, absl::Time now) {
  try {
    if (!readings_.empty() && !CountsBetween(readings_.back().json, status_json)) Clear();
    readings_.push_back({status_json, now});
    while (readings_.size() > 2 && now - readings_[1].time >= length_) readings_.pop_front();
    const Reading& first = readings_.front();
    return RecentStatus{CountsBetween(first.json, status_json).value_or(""), now - first.time};
  } catch (const nlohmann::json::exception& error) {
    Clear();
    return UnreadableStatus(error.what());
  }
}

}  // namespace kvloft
