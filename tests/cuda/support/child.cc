#include "tests/cuda/support/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>

#include "absl/strings/escaping.h"
#include "tests/cuda/support/test_driver.h"

namespace kvloft {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1, nullptr);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

std::vector<std::string> EngineCommand(uint64_t size_bytes, int ordinal,
                                       const std::string& address) {
  std::vector<std::string> command = {"cuda_test_engine", std::to_string(ordinal),
                                      std::to_string(size_bytes)};
  if (!address.empty()) command.push_back(address);
  return command;
}

}  // namespace

Child::Child(std::vector<std::string> command, std::vector<std::string> environment) {
  command[0] = BinFolder() + "/" + command[0];
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name(*entry, std::strcspn(*entry, "=") + 1);
    const auto sets_it = [&](const std::string& other) { return other.starts_with(name); };
    if (std::ranges::none_of(environment, sets_it)) environment.emplace_back(*entry);
  }
  const std::vector<char*> argv = Pointers(command);
  const std::vector<char*> envp = Pointers(environment);
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot create a pipe");
  output_ = UniqueFd(ends[0]);
  const UniqueFd write_end(ends[1]);
  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("cannot fork");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(write_end.get(), STDOUT_FILENO);
  execve(argv[0], argv.data(), envp.data());
  _exit(127);
}

std::string Child::ReadUntil(char end) {
  std::string text;
  char next = 0;
  while (TEMP_FAILURE_RETRY(read(output_.get(), &next, 1)) == 1 && next != end) text += next;
  return text;
}

int Child::Wait() {
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(std::exchange(pid_, -1), &status, 0));
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void Child::Kill() {
  if (pid_ > 0 && kill(pid_, SIGKILL) == 0) Wait();
}

EngineProcess::EngineProcess(uint64_t size_bytes, int ordinal, const std::string& address)
    : Child(EngineCommand(size_bytes, ordinal, address)),
      handle_(absl::HexStringToBytes(ReadUntil('\n'))) {
  if (handle_.size() != CU_IPC_HANDLE_SIZE) throw std::runtime_error("the engine did not start");
}

}  // namespace kvloft
