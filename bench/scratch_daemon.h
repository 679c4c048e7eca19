// A daemon that the benchmark starts for itself, so that it knows the pool, the drive and the
// threads that it measures, and disturbs no cache in use. Destroying the object kills the daemon
// and removes its files.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "bench/child_process.h"

namespace kvloft::bench {

struct ScratchOptions {
  // The daemon's folders are made inside these.
  std::string memory_path;
  std::string disk_path;
  uint64_t memory_bytes = 0;
  // With 0 there is no disk tier.
  uint64_t disk_bytes = 0;
  bool admit_all = true;
  int threads = 0;
  // The text of one more --tier, if any.
  std::string tier;
  // NAME=VALUE entries, added to this process's environment.
  std::vector<std::string> environment;
  // Extra flags for `kvloft serve`.
  std::vector<std::string> flags;
};

// Returns the path of the file of that name in this program's folder.
absl::StatusOr<std::string> FindBesideThisProgram(const std::string& name);

class ScratchDaemon {
 public:
  // Runs the `kvloft` that lies beside this program, and returns when it answers.
  static absl::StatusOr<std::unique_ptr<ScratchDaemon>> Start(const ScratchOptions& options);
  ~ScratchDaemon();

  // Kill sends SIGKILL. Run starts the daemon again on the same files, and returns when it answers.
  void Kill() { process_ = nullptr; }
  absl::Status Run();
  // Simulates a reboot while the daemon is dead: it removes the pool, and drops the disk tier's
  // table from the page cache.
  absl::Status LoseMemory() const;

  const std::string& address() const { return address_; }
  // The files that hold the chunks.
  std::string pool_file() const { return pool_folder_ + "/kvloft.data"; }
  std::string disk_file() const { return disk_folder_ + "/kvloft.data"; }
  // These return the kernel's I/O counters for the daemon, or nothing if the kernel has none.
  std::optional<uint64_t> BytesReadFromDrives() const { return IoCounter("read_bytes:"); }
  std::optional<uint64_t> BytesWrittenToDrives() const { return IoCounter("write_bytes:"); }
  // Returns the user and system time of all its threads.
  absl::Duration CpuTime() const;
  // Returns its resident memory that no file backs, which excludes the pool.
  uint64_t PrivateBytes() const;

 private:
  ScratchDaemon() = default;
  absl::StatusOr<std::string> MakeFolder(const std::string& parent);
  std::optional<uint64_t> IoCounter(const std::string& label) const;

  std::vector<std::string> command_;
  std::vector<std::string> folders_;
  std::string pool_folder_;
  std::string disk_folder_;
  std::string address_;
  std::unique_ptr<ChildProcess> process_;
};

}  // namespace kvloft::bench
