// A sliding window of a daemon's status readings, from which `kvloft status --watch` computes
// rates. One thread uses it.
#pragma once

#include <deque>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace kvloft {

// A status whose counters cover only the last `span`. Its other figures are the latest values.
struct RecentStatus {
  std::string json;
  absl::Duration span;
};

class StatusWindow {
 public:
  explicit StatusWindow(absl::Duration length) : length_(length) {}

  // The span is zero after the first reading, and again when a counter decreases, which means that
  // the daemon has restarted.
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
