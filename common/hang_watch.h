// Waits for work that may hang in a file system, for as long as it makes progress.
#pragma once

#include "absl/functional/any_invocable.h"
#include "absl/time/time.h"

namespace kvloft {

// Runs `task` on a thread of its own. False once that thread has not run at all for `timeout`. The
// task then goes on by itself, so it must own all that it uses. Where no thread can be started,
// the task runs on the caller's, unwatched.
bool RunUnlessItHangs(absl::AnyInvocable<void()> task, absl::Duration timeout);

}  // namespace kvloft
