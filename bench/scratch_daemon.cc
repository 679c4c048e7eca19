#include "bench/scratch_daemon.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {
namespace {

absl::StatusOr<std::string> DaemonBinary() {
  std::error_code error;
  std::string path =
      std::filesystem::read_symlink("/proc/self/exe", error).replace_filename("kvloft");
  if (access(path.c_str(), X_OK) != 0) return ErrnoError("cannot run the daemon at ", path);
  return path;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ScratchDaemon>> ScratchDaemon::Start(const ScratchOptions& options) {
  auto daemon = absl::WrapUnique(new ScratchDaemon);
  KVLOFT_ASSIGN_OR_RETURN(const std::string binary, DaemonBinary());
  KVLOFT_ASSIGN_OR_RETURN(daemon->pool_folder_, daemon->MakeFolder(options.memory_path));
  // Not in a folder of the user's, whose path may be too long for a socket.
  KVLOFT_ASSIGN_OR_RETURN(const std::string sockets, daemon->MakeFolder("/tmp"));
  daemon->address_ = absl::StrCat("unix://", sockets, "/kvloft.sock");
  std::vector<std::string> command = {binary,
                                      "serve",
                                      "--metrics=off",
                                      "--listen=" + daemon->address_,
                                      "--memory-path=" + daemon->pool_folder_,
                                      absl::StrCat("--memory=", options.memory_bytes),
                                      absl::StrCat("--threads=", options.threads)};
  if (options.disk_bytes > 0) {
    KVLOFT_ASSIGN_OR_RETURN(daemon->disk_folder_, daemon->MakeFolder(options.disk_path));
    command.push_back(
        absl::StrCat("--tier=type=disk,path=", daemon->disk_folder_, ",size=", options.disk_bytes));
  }
  KVLOFT_ASSIGN_OR_RETURN(daemon->process_, ChildProcess::Start(std::move(command)));
  KVLOFT_RETURN_IF_ERROR(daemon->WaitUntilServing());
  return daemon;
}

ScratchDaemon::~ScratchDaemon() {
  process_ = nullptr;
  std::error_code ignored;
  for (const std::string& folder : folders_) std::filesystem::remove_all(folder, ignored);
}

absl::StatusOr<std::string> ScratchDaemon::MakeFolder(const std::string& parent) {
  std::string path = parent + "/kvloft-bench-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) return ErrnoError("cannot create a folder in ", parent);
  return folders_.emplace_back(path);
}

absl::Status ScratchDaemon::WaitUntilServing() {
  const Stopwatch waited;
  while (process_->running() && waited.elapsed() < absl::Minutes(1)) {
    if (client::Client::Connect(address_).ok()) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::UnavailableError("the daemon did not start:\n" + process_->Output());
}

std::optional<uint64_t> ScratchDaemon::BytesReadFromDrives() const {
  std::ifstream counters(absl::StrCat("/proc/", process_->pid(), "/io"));
  std::string name;
  for (uint64_t value = 0; counters >> name >> value;) {
    if (name == "read_bytes:") return value;
  }
  return std::nullopt;
}

}  // namespace kvloft::bench
