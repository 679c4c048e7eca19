// Starting threads in a process that may have run out of them, as under a pids limit or
// RLIMIT_NPROC.
//
// std::thread and ThreadPool throw when no thread can be started. During start-up nobody catches
// that, and the program ends with a message. Whatever starts a thread later does it through one of
// these functions, so that the shortage costs one call.
#pragma once

#include <system_error>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"

namespace kvloft {

// ResourceExhausted, with the limits that the operator can raise.
absl::Status OutOfThreads(const std::system_error& error);

// Returns what `start` returns, which is a Status or a StatusOr. If `start` needs a thread and gets
// none, what it has constructed so far is destroyed and the result is OutOfThreads.
template <typename Start>
auto UnlessOutOfThreads(Start start) -> decltype(start()) {
  try {
    return start();
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::resource_unavailable_try_again) throw;
    return OutOfThreads(error);
  }
}

// Runs `task` on a thread that nobody joins. If that fails, `task` is destroyed without having run.
absl::Status StartDetached(absl::AnyInvocable<void()> task);

// Whether `count` more threads could run at this moment. Call it before a library that aborts, or
// says nothing, when it cannot start its own.
absl::Status CheckSpareThreads(int count);

}  // namespace kvloft
