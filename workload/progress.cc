#include "workload/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "absl/strings/str_format.h"

namespace kvloft {
namespace {

constexpr size_t kBarColumns = 24;
constexpr char kEraseLine[] = "\r\x1B[K";

size_t TerminalColumns() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

ProgressBar::ProgressBar(std::string label, uint64_t total)
    : label_(std::move(label)), total_(total), shown_(total > 0 && isatty(STDERR_FILENO) == 1) {}

void ProgressBar::Show(uint64_t done, absl::string_view note) {
  if (!shown_ || (drawn_ && since_drawn_.elapsed() < absl::Milliseconds(100))) return;
  done = std::min(done, total_);
  std::string bar(kBarColumns * done / total_, '#');
  bar.resize(kBarColumns, '.');
  std::string line = absl::StrFormat("%s [%s] %d/%d", label_, bar, done, total_);
  if (!note.empty()) absl::StrAppendFormat(&line, ", %s", note);
  if (done > 0) {
    const double seconds = absl::ToDoubleSeconds(since_start_.elapsed());
    absl::StrAppendFormat(&line, ", %.0f s left", seconds * (total_ - done) / done);
  }
  // A line that wrapped could not be erased.
  std::cerr << kEraseLine + line.substr(0, TerminalColumns() - 1);
  drawn_ = true;
  since_drawn_ = {};
}

void ProgressBar::Erase() {
  if (std::exchange(drawn_, false)) std::cerr << kEraseLine;
}

}  // namespace kvloft
