// A program of the build, as a child process. Failures throw, which ends the test.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

#include "common/unique_fd.h"

namespace kvloft {

class Child {
 public:
  // `command` starts with a name in the folder of binaries. `environment` has NAME=VALUE entries
  // that go before this process's.
  explicit Child(std::vector<std::string> command, std::vector<std::string> environment = {});
  ~Child() { Kill(); }

  // From its standard output, up to and without `end`, or else all of it.
  std::string ReadUntil(char end);
  // The exit status.
  int Wait();
  void Kill();

 private:
  pid_t pid_ = -1;
  UniqueFd output_;
};

// See engine_main.cc. It is ready when the constructor returns.
class EngineProcess : public Child {
 public:
  explicit EngineProcess(uint64_t size_bytes, int ordinal = 0, const std::string& address = "");

  const std::string& handle() const { return handle_; }

 private:
  std::string handle_;
};

}  // namespace kvloft
