#include "server/cli/doctor/doctor_daemon.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/status.h"
#include "common/unique_fd.h"

namespace kvloft {
namespace {

// The first registration waits for the driver to start, which is slow on a node of many GPUs.
constexpr absl::Duration kTimeout = absl::Seconds(60);

absl::StatusOr<std::string> CreateFolder(const std::string& parent) {
  std::string path = parent + "/kvloft-doctor-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) return ErrnoError("cannot create a folder in ", parent);
  return path;
}

void RemoveFolder(const std::string& path) {
  std::error_code ignored;
  if (!path.empty()) std::filesystem::remove_all(path, ignored);
}

}  // namespace

absl::StatusOr<std::unique_ptr<TrialDaemon>> TrialDaemon::Start(const std::string& memory_path,
                                                                uint64_t pool_bytes) {
  auto daemon = absl::WrapUnique(new TrialDaemon);
  KVLOFT_ASSIGN_OR_RETURN(daemon->pool_folder_, CreateFolder(memory_path));
  // Use /tmp, because $TMPDIR may be too long for a socket's path.
  KVLOFT_ASSIGN_OR_RETURN(daemon->folder_, CreateFolder("/tmp"));
  KVLOFT_RETURN_IF_ERROR(daemon->Spawn(pool_bytes));
  KVLOFT_RETURN_IF_ERROR(daemon->Connect());
  // The daemon has its files open by now. Unlinking them ensures that an interrupted check leaves
  // no pool behind.
  RemoveFolder(daemon->pool_folder_);
  return daemon;
}

TrialDaemon::~TrialDaemon() {
  client_.reset();
  if (pid_ > 0 && kill(pid_, SIGKILL) == 0) TEMP_FAILURE_RETRY(waitpid(pid_, nullptr, 0));
  RemoveFolder(folder_);
  RemoveFolder(pool_folder_);
}

std::string TrialDaemon::Log() const {
  std::ostringstream log;
  log << std::ifstream(folder_ + "/log").rdbuf();
  return std::string(absl::StripAsciiWhitespace(log.str()));
}

absl::Status TrialDaemon::Spawn(uint64_t pool_bytes) {
  // Run the program by the name that it was called with. /proc/self/exe is only the fallback,
  // because it is the dynamic loader in a bundle that brings its own.
  std::vector<std::string> command = {program_invocation_name,
                                      "serve",
                                      "--listen",
                                      address(),
                                      "--memory-path",
                                      pool_folder_,
                                      "--memory",
                                      absl::StrCat(pool_bytes),
                                      "--metrics",
                                      "off"};
  std::vector<char*> argv(command.size() + 1, nullptr);
  for (size_t i = 0; i < command.size(); ++i) argv[i] = command[i].data();
  const UniqueFd log(open((folder_ + "/log").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
  if (!log.valid()) return ErrnoError("cannot create a log in ", folder_);
  pid_ = fork();
  if (pid_ < 0) return ErrnoError("cannot start a daemon");
  if (pid_ > 0) return absl::OkStatus();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  dup2(log.get(), STDOUT_FILENO);
  dup2(log.get(), STDERR_FILENO);
  execvp(argv[0], argv.data());
  execv("/proc/self/exe", argv.data());
  _exit(EXIT_FAILURE);
}

absl::Status TrialDaemon::Connect() {
  const SteadyClock clock;
  const absl::Time deadline = clock.Now() + kTimeout;
  while (clock.Now() < deadline) {
    absl::StatusOr<client::Client> connected = client::Client::Connect(
        address(), {.timeout = kTimeout, .engine = "doctor", .version = KVLOFT_VERSION});
    if (connected.ok()) {
      client_ = *std::move(connected);
      return absl::OkStatus();
    }
    if (waitpid(pid_, nullptr, WNOHANG) == pid_) {
      pid_ = -1;
      break;
    }
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::UnavailableError(absl::StrCat(
      "the daemon for the check did not start; try a smaller --size or another --memory-path. It "
      "said: ",
      Log()));
}

}  // namespace kvloft
