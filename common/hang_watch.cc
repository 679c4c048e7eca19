#include "common/hang_watch.h"

#include <pthread.h>

#include <csignal>
#include <ctime>
#include <memory>
#include <thread>
#include <utility>

#include "common/mutex.h"
#include "common/threads.h"

namespace kvloft {
namespace {

constexpr absl::Duration kLook = absl::Milliseconds(100);

struct Outcome {
  absl::AnyInvocable<void()> task;
  Mutex mutex;
  CondVar changed;
  bool ended ABSL_GUARDED_BY(mutex) = false;
};

absl::Duration TimeOnCpu(std::thread& thread) {
  clockid_t clock{};
  timespec time{};
  if (pthread_getcpuclockid(thread.native_handle(), &clock) == 0) clock_gettime(clock, &time);
  return absl::DurationFromTimespec(time);
}

// A thread that is left behind must not take the signals that ask the process to stop.
void BlockStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

bool RunUnlessItHangs(absl::AnyInvocable<void()> task, absl::Duration timeout) {
  const auto outcome = std::make_shared<Outcome>();
  outcome->task = std::move(task);
  std::thread thread;
  const absl::Status started = UnlessOutOfThreads([&] {
    thread = std::thread([outcome] {
      BlockStopSignals();
      outcome->task();
      MutexLock lock(outcome->mutex);
      outcome->ended = true;
      outcome->changed.Signal();
    });
    return absl::OkStatus();
  });
  if (!started.ok()) {
    outcome->task();
    return true;
  }
  {
    MutexLock lock(outcome->mutex);
    for (absl::Duration still, ran; !outcome->ended;) {
      if (still >= timeout) {
        thread.detach();
        return false;
      }
      const absl::Duration before = std::exchange(ran, TimeOnCpu(thread));
      if (ran != before) still = absl::ZeroDuration();
      if (!outcome->changed.WaitFor(outcome->mutex, kLook)) still += kLook;
    }
  }
  thread.join();
  return true;
}

}  // namespace kvloft
