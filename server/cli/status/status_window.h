// The latest readings of a daemon's status, from which `kvloft status --watch` takes its rates.
// One thread uses it.
#pragma once

#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvloft {

// A status whose counts are those of the last `span`. Its other figures are the latest.
struct RecentStatus {
  std::string json;
  absl::Duration span;
};

class StatusWindow {
 public:
  explicit StatusWindow(absl::Duration length) : length_(length) {}

  // The span is zero at first, and after a count has fallen, which shows a restart.
  absl::StatusOr<RecentStatus> Add(const std::string& status_json, absl::Time now);
  void Clear() { readings_.clear(); }

 private:
  struct Reading {
    std::string json;
    absl::Time time;
  };

  const absl::Duration length_;
  std::deque<Reading> readings_;
};

}  // namespace kvloft
