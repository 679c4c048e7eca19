#include "common/status.h"

#include <unistd.h>

#include <iostream>

#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "server/cli/commands.h"
#include "server/cli/status_table.h"

namespace kvloft {
namespace {

constexpr absl::Duration kWatchInterval = absl::Seconds(1);
constexpr char kClearScreen[] = "\x1b[H\x1b[2J";

absl::StatusOr<std::string> Report(const client::Client& daemon, bool json) {
  KVLOFT_ASSIGN_OR_RETURN(const std::string status, daemon.StatusJson());
  return json ? status + "\n" : StatusTable(status);
}

absl::Status Print(const std::string& text) {
  std::cout << text << std::flush;
  return std::cout ? absl::OkStatus() : absl::UnavailableError("cannot write to standard output");
}

// Goes on while the daemon is away, because a restart is what people often watch for.
absl::Status Watch(const client::Client& daemon, bool json) {
  const bool redraw = !json && isatty(STDOUT_FILENO) == 1;
  for (;; absl::SleepFor(kWatchInterval)) {
    const absl::StatusOr<std::string> report = Report(daemon, json);
    if (redraw) KVLOFT_RETURN_IF_ERROR(Print(kClearScreen));
    if (report.ok()) {
      KVLOFT_RETURN_IF_ERROR(Print(json ? *report : *report + "\n"));
    } else {
      std::cerr << "kvloft: " << report.status().message() << "\n";
    }
  }
}

}  // namespace

absl::Status RunStatus(const StatusArguments& arguments) {
  KVLOFT_ASSIGN_OR_RETURN(
      const client::Client daemon,
      client::Client::Connect(arguments.address, {.timeout = arguments.timeout}));
  if (arguments.watch) return Watch(daemon, arguments.json);
  KVLOFT_ASSIGN_OR_RETURN(const std::string report, Report(daemon, arguments.json));
  return Print(report);
}

}  // namespace kvloft
