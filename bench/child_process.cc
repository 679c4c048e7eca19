#include "bench/child_process.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "common/size.h"
#include "common/status.h"

namespace kvloft::bench {

absl::StatusOr<std::unique_ptr<ChildProcess>> ChildProcess::Start(
    std::vector<std::string> command) {
  std::vector<char*> argv(command.size() + 1, nullptr);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  UniqueFd output(memfd_create("kvloft-bench-output", MFD_CLOEXEC));
  if (!output.valid()) return ErrnoError("cannot run ", command[0]);
  const pid_t pid = fork();
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(output.get(), STDOUT_FILENO);
    dup2(output.get(), STDERR_FILENO);
    execvp(argv[0], argv.data());
    _exit(kCannotRun);
  }
  if (pid < 0) return ErrnoError("cannot run ", command[0]);
  return absl::WrapUnique(new ChildProcess(pid, std::move(output)));
}

ChildProcess::~ChildProcess() {
  if (running()) kill(pid_, SIGKILL);
  Wait();
}

void ChildProcess::Reap(int flags) {
  if (exit_status_) return;
  int status = 0;
  if (TEMP_FAILURE_RETRY(waitpid(pid_, &status, flags)) == 0) return;
  exit_status_ = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

bool ChildProcess::running() {
  Reap(WNOHANG);
  return !exit_status_;
}

int ChildProcess::Wait() {
  Reap(0);
  return *exit_status_;
}

std::string ChildProcess::Output() const {
  std::string text(16 * kKiB, '\0');
  text.resize(std::max<ssize_t>(pread(output_.get(), text.data(), text.size(), 0), 0));
  absl::StripAsciiWhitespace(&text);
  return text;
}

}  // namespace kvloft::bench
