// A progress bar on standard error, shown only if that is a terminal. It erases itself at the end.
// Only one thread at a time may call it.
#pragma once

#include <cstdint>
#include <string>

#include "absl/strings/string_view.h"
#include "workload/stopwatch.h"

namespace kvloft {

class ProgressBar {
 public:
  ProgressBar(std::string label, uint64_t total);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar() { Erase(); }

  // Draws at most ten times a second.
  void Show(uint64_t done, absl::string_view note = "");
  // Clears the bar, so that other output can be printed.
  void Erase();

 private:
  const std::string label_;
  const uint64_t total_;
  const bool shown_;
  bool drawn_ = false;
  Stopwatch since_start_;
  Stopwatch since_drawn_;
};

}  // namespace kvloft
