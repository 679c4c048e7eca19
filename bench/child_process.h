// A program that the benchmark runs. It is killed when this object is destroyed or this process
// exits.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/unique_fd.h"

namespace kvloft::bench {

class ChildProcess {
 public:
  // The exit status when the program cannot be run.
  static constexpr int kCannotRun = 127;

  // A program without a slash is looked for on $PATH. Call it from the main thread.
  static absl::StatusOr<std::unique_ptr<ChildProcess>> Start(std::vector<std::string> command);
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  bool running();
  // Returns the exit status, or 128 plus the number of the signal that killed it.
  int Wait();
  // Returns the beginning of its standard output and standard error.
  std::string Output() const;

 private:
  ChildProcess(pid_t pid, UniqueFd output) : pid_(pid), output_(std::move(output)) {}
  void Reap(int flags);

  const pid_t pid_;
  const UniqueFd output_;
  std::optional<int> exit_status_;
};

}  // namespace kvloft::bench
