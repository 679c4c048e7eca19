// The real daemon as a child process, in folders of its own. It is killed, and they are removed,
// when the object goes. Failures throw, which ends the test.
#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "client/cpp/client.h"
#include "common/unique_fd.h"
#include "tests/support/testing.h"

namespace kvloft {

struct DaemonOptions {
  std::string memory = "64MiB";
  // The size of a disk tier, or empty for none.
  std::string disk;
  // More flags for `kvloft serve`.
  std::vector<std::string> flags;
  // NAME=VALUE entries that go before this process's environment.
  std::vector<std::string> environment;
};

// A test that uses it links kvloft_client and depends on the daemon's target. $KVLOFT_BIN_DIR
// names another folder for the binary.
class DaemonProcess {
 public:
  explicit DaemonProcess(DaemonOptions options = {}) : options_(std::move(options)) { Start(); }
  ~DaemonProcess() {
    Kill();
    if (testing::Test::HasFailure()) std::cerr << "The daemon's log:\n" << Log();
  }

  std::string address() const { return "unix://" + folder_ / "kvloft.sock"; }
  const std::string& pool_path() const { return pool_.path(); }
  pid_t pid() const { return pid_; }
  std::string Log() const {
    return (std::ostringstream() << std::ifstream(folder_ / "log").rdbuf()).str();
  }

  // Returns when it answers, and its disk tier has opened.
  void Start() {
    Spawn();
    bool exited = false;
    const bool settled = Eventually([&] {
      exited = waitpid(pid_, nullptr, WNOHANG) == pid_;
      return exited || Serves();
    });
    if (settled && !exited) return;
    if (exited) pid_ = -1;
    Kill();
    throw std::runtime_error("the daemon did not start:\n" + Log());
  }

  // Each returns once the signal has taken effect.
  void Kill() { End(SIGKILL); }
  // The status is waitpid's, so 0 for a clean exit.
  int Terminate() { return End(SIGTERM); }
  void Freeze() const {
    siginfo_t info{};
    if (Signal(SIGSTOP))
      TEMP_FAILURE_RETRY(waitid(P_PID, pid_, &info, WSTOPPED | WEXITED | WNOWAIT));
  }
  void Thaw() const { Signal(SIGCONT); }

  void KillAndRestart() {
    Kill();
    Start();
  }

 private:
  bool Serves() const {
    const absl::StatusOr<client::Client> connected = client::Client::Connect(address());
    if (!connected.ok() || options_.disk.empty()) return connected.ok();
    const absl::StatusOr<std::string> status = connected->StatusJson();
    return status.ok() && status->find("\"healthy\":false") == std::string::npos;
  }

  static std::vector<char*> Pointers(std::vector<std::string>& strings) {
    std::vector<char*> pointers(strings.size() + 1, nullptr);
    for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
    return pointers;
  }

  std::vector<std::string> Command() const {
    const char* folder = std::getenv("KVLOFT_BIN_DIR");
    const std::string binary = std::string(folder ? folder : KVLOFT_BIN_DIR) + "/kvloft";
    std::vector<std::string> command = {binary,          "serve",     "--listen", address(),
                                        "--metrics",     "off",       "--memory", options_.memory,
                                        "--memory-path", pool_.path()};
    if (!options_.disk.empty()) {
      command.emplace_back("--tier");
      // The machine's own drive may stall for longer than the default timeout.
      command.push_back("type=disk,timeout=1m,path=" + folder_ / "disk" + ",size=" + options_.disk);
    }
    command.insert(command.end(), options_.flags.begin(), options_.flags.end());
    return command;
  }

  void Spawn() {
    std::vector<std::string> command = Command();
    std::vector<std::string> environment = options_.environment;
    for (char** entry = environ; *entry != nullptr; ++entry) environment.emplace_back(*entry);
    const std::vector<char*> argv = Pointers(command);
    const std::vector<char*> envp = Pointers(environment);
    const UniqueFd log(
        open((folder_ / "log").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
    pid_ = fork();
    if (pid_ < 0) throw std::runtime_error("cannot fork");
    if (pid_ > 0) return;
    // A test that crashes must leave no daemon. So start it from a thread that outlives it.
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(log.get(), STDOUT_FILENO);
    dup2(log.get(), STDERR_FILENO);
    execve(argv[0], argv.data(), envp.data());
    _exit(127);
  }

  bool Signal(int number) const { return pid_ > 0 && kill(pid_, number) == 0; }

  int End(int number) {
    int status = 0;
    if (Signal(number)) TEMP_FAILURE_RETRY(waitpid(pid_, &status, 0));
    pid_ = -1;
    return status;
  }

  const DaemonOptions options_;
  const TempFolder folder_;
  const TempFolder pool_{"/dev/shm"};
  pid_t pid_ = -1;
};

}  // namespace kvloft
