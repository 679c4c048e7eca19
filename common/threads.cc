#include "common/threads.h"

#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/thread_pool.h"

namespace kvloft {

absl::Status OutOfThreads(const std::system_error& error) {
  return absl::ResourceExhaustedError(
      absl::StrCat("cannot start a thread (", error.code().message(),
                   "); raise the container's pids limit, systemd's TasksMax or 'ulimit -u'"));
}

absl::Status StartDetached(absl::AnyInvocable<void()> task) {
  return UnlessOutOfThreads([&task] {
    std::thread(std::move(task)).detach();
    return absl::OkStatus();
  });
}

absl::Status CheckSpareThreads(int count) {
  return UnlessOutOfThreads([count] {
    const ThreadPool spare("kvloft-spare", count);
    return absl::OkStatus();
  });
}

}  // namespace kvloft
