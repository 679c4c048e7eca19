#include "bench/scratch_daemon.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>

#include "absl/memory/memory.h"
#include "absl/time/clock.h"
#include "client/cpp/client.h"
#include "common/status.h"
#include "workload/stopwatch.h"

namespace kvloft::bench {

absl::StatusOr<std::string> FindBesideThisProgram(const std::string& name) {
  std::error_code error;
  std::string path = std::filesystem::read_symlink("/proc/self/exe", error).replace_filename(name);
  if (access(path.c_str(), F_OK) != 0)
    return ErrnoError("cannot find ", path, " beside kvloft-bench");
  return path;
}

absl::StatusOr<std::unique_ptr<ScratchDaemon>> ScratchDaemon::Start(const ScratchOptions& options) {
  auto daemon = absl::WrapUnique(new ScratchDaemon);
  KVLOFT_ASSIGN_OR_RETURN(const std::string binary, FindBesideThisProgram("kvloft"));
  KVLOFT_ASSIGN_OR_RETURN(daemon->pool_folder_, daemon->MakeFolder(options.memory_path));
  // The socket goes in /tmp, because the path of the user's folder may be too long for a socket.
  KVLOFT_ASSIGN_OR_RETURN(const std::string sockets, daemon->MakeFolder("/tmp"));
  daemon->address_ = absl::StrCat("unix://", sockets, "/kvloft.sock");
  daemon->command_ = {binary,
                      "serve",
                      "--metrics=off",
                      "--listen=" + daemon->address_,
                      "--memory-path=" + daemon->pool_folder_,
                      absl::StrCat("--memory=", options.memory_bytes),
                      absl::StrCat("--threads=", options.threads)};
  if (options.disk_bytes > 0) {
    KVLOFT_ASSIGN_OR_RETURN(daemon->disk_folder_, daemon->MakeFolder(options.disk_path));
    daemon->command_.push_back(
        absl::StrCat("--tier=type=disk,timeout=1m,admit=", options.admit_all ? "all" : "auto",
                     ",path=", daemon->disk_folder_, ",size=", options.disk_bytes));
  }
  std::vector<std::string>& command = daemon->command_;
  command.insert(command.end(), options.flags.begin(), options.flags.end());
  if (!options.tier.empty()) command.push_back("--tier=" + options.tier);
  if (!options.environment.empty()) {
    command.insert(command.begin(), options.environment.begin(), options.environment.end());
    command.insert(command.begin(), "env");
  }
  KVLOFT_RETURN_IF_ERROR(daemon->Run());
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

absl::Status ScratchDaemon::LoseMemory() const {
  std::error_code error;
  std::filesystem::remove_all(pool_folder_, error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot remove " + pool_folder_);
  const std::string path = disk_folder_ + "/kvloft.table";
  const UniqueFd table(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!table.valid() || fdatasync(table.get()) != 0) return ErrnoError("cannot sync ", path);
  posix_fadvise(table.get(), 0, 0, POSIX_FADV_DONTNEED);
  return absl::OkStatus();
}

absl::Status ScratchDaemon::Run() {
  KVLOFT_ASSIGN_OR_RETURN(process_, ChildProcess::Start(command_));
  const Stopwatch waited;
  while (process_->running() && waited.elapsed() < absl::Minutes(1)) {
    if (client::Client::Connect(address_).ok()) return absl::OkStatus();
    absl::SleepFor(absl::Milliseconds(10));
  }
  return absl::UnavailableError("the daemon did not start:\n" + process_->Output());
}

std::optional<uint64_t> ScratchDaemon::IoCounter(const std::string& label) const {
  std::ifstream counters(absl::StrCat("/proc/", process_->pid(), "/io"));
  std::string name;
  for (uint64_t value = 0; counters >> name >> value;) {
    if (name == label) return value;
  }
  return std::nullopt;
}

absl::Duration ScratchDaemon::CpuTime() const {
  clockid_t clock{};
  if (clock_getcpuclockid(process_->pid(), &clock) != 0) return absl::ZeroDuration();
  return kvloft::CpuTime(clock);
}

uint64_t ScratchDaemon::PrivateBytes() const {
  std::ifstream pages(absl::StrCat("/proc/", process_->pid(), "/statm"));
  uint64_t mapped = 0;
  uint64_t resident = 0;
  uint64_t shared = 0;
  pages >> mapped >> resident >> shared;
  return (resident - shared) * getpagesize();
}

}  // namespace kvloft::bench
