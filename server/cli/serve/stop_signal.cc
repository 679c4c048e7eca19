#include "server/cli/serve/stop_signal.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>

#include "common/clock.h"
#include "common/log.h"

namespace kvloft {
namespace {

constexpr absl::Duration kCleanupTimeout = absl::Seconds(1);
constexpr absl::Duration kStopPollInterval = absl::Milliseconds(100);

sigset_t StopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  return signals;
}

}  // namespace

StopSignal::StopSignal(absl::Duration limit) {
  const sigset_t signals = StopSignals();
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  watcher_ = std::thread([this, limit] { Watch(limit); });
}

StopSignal::~StopSignal() {
  closing_ = true;
  // The signal is blocked, so this only wakes the watcher.
  pthread_kill(watcher_.native_handle(), SIGINT);
  watcher_.join();
}

void StopSignal::Watch(absl::Duration limit) {
  const sigset_t signals = StopSignals();
  const SteadyClock clock;
  absl::Time deadline = absl::InfiniteFuture();
  while (clock.Now() < deadline) {
    if (work_done_) deadline = std::min(deadline, clock.Now() + kCleanupTimeout);
    const timespec wait = absl::ToTimespec(received_ > 0 ? kStopPollInterval : absl::Hours(1));
    const int signal = sigtimedwait(&signals, nullptr, &wait);
    if (closing_) return;
    if (signal < 0) continue;
    if (received_ == 0) {
      deadline = clock.Now() + limit;
      LogInfo("stopping on ", signal == SIGINT ? "SIGINT" : "SIGTERM");
    }
    ++received_;
    received_.notify_all();
  }
  if (work_done_) std::_Exit(0);
  LogError("still busy ", absl::FormatDuration(limit),
           " after the signal, so exiting without waiting; check whether a drive hangs");
  std::_Exit(1);
}

}  // namespace kvloft
