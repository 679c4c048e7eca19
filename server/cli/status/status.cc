#include "common/status.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "common/clock.h"
#include "server/cli/commands.h"
#include "server/cli/status/status_table.h"
#include "server/cli/status/status_window.h"

namespace kvloft {
namespace {

constexpr absl::Duration kWatchInterval = absl::Seconds(1);
constexpr absl::Duration kWatchWindow = absl::Seconds(10);
constexpr char kClearScreen[] = "\x1b[H\x1b[2J";

absl::StatusOr<std::string> Report(const client::Client& daemon, bool json) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string status, daemon.StatusJson());
  return json ? status + "\n" : StatusTable(status);
}

absl::StatusOr<std::string> ReportRates(const client::Client& daemon, StatusWindow& window) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string status, daemon.StatusJson());
  KVLOFT_ASSIGN_OR_RETURN(const RecentStatus recent, window.Add(status, SteadyClock().Now()));
  return RatesTable(recent);
}

// Crops the text to the terminal. Otherwise the first lines would scroll off the screen.
std::string FitToTerminal(const std::string& text) {
  winsize size{};
  if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0 || size.ws_col == 0) {
    return text;
  }
  std::vector<absl::string_view> lines = absl::StrSplit(text, '\n');
  lines.resize(std::min<size_t>(lines.size(), size.ws_row));
  for (absl::string_view& line : lines) line = line.substr(0, size.ws_col);
  return absl::StrJoin(lines, "\n");
}

absl::StatusOr<client::Client> ConnectTo(const StatusArguments& arguments) {
  return client::Client::Connect(arguments.address, {.timeout = arguments.timeout});
}

// It continues while the daemon is down, because people often watch for a start or a restart.
absl::Status Watch(const StatusArguments& arguments) {
  absl::StatusOr<client::Client> daemon = ConnectTo(arguments);
  while (absl::IsUnavailable(daemon.status()) || absl::IsDeadlineExceeded(daemon.status())) {
    std::cerr << "kvloft: " << daemon.status().message() << "\n";
    absl::SleepFor(kWatchInterval);
    daemon = ConnectTo(arguments);
  }
  KVLOFT_RETURN_IF_ERROR(daemon.status());
  const bool json = arguments.json;
  const bool redraw = !json && isatty(STDOUT_FILENO) == 1;
  StatusWindow window(kWatchWindow);
  for (; std::cout; absl::SleepFor(kWatchInterval)) {
    const absl::StatusOr<std::string> report =
        json ? Report(*daemon, json) : ReportRates(*daemon, window);
    if (redraw) {
      std::cout << kClearScreen + FitToTerminal(report.value_or("")) << std::flush;
    } else if (report.ok()) {
      std::cout << *report << (json ? "" : "\n") << std::flush;
    }
    if (report.ok()) continue;
    std::cerr << "kvloft: " << report.status().message() << "\n";
    window.Clear();
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status RunStatus(const StatusArguments& arguments) {
  if (arguments.watch) return Watch(arguments);
  KVLOFT_ASSIGN_OR_RETURN(const client::Client daemon, ConnectTo(arguments));
  KVLOFT_ASSIGN_OR_RETURN(const std::string report, Report(daemon, arguments.json));
  std::cout << report;
  return absl::OkStatus();
}

}  // namespace kvloft
