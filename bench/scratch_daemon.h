// A daemon of the benchmark's own, so that it knows the pool, the drive and the threads that it
// measures, and disturbs no cache in use. Nothing of it is left when the object goes.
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
  // 0 for no disk tier.
  uint64_t disk_bytes = 0;
  bool admit_all = true;
  int threads = 0;
  // The text of one more --tier, if any.
  std::string tier;
  // NAME=VALUE, beside this process's own.
  std::vector<std::string> environment;
  // Further ones for `kvloft serve`.
  std::vector<std::string> flags;
};

// The path of a file of that name in this program's folder.
absl::StatusOr<std::string> FindBesideThisProgram(const std::string& name);

class ScratchDaemon {
 public:
  // Runs the `kvloft` that lies beside this program, and returns when it answers.
  static absl::StatusOr<std::unique_ptr<ScratchDaemon>> Start(const ScratchOptions& options);
  ~ScratchDaemon();

  // With SIGKILL. Run starts it again on the same files, and returns when it answers.
  void Kill() { process_ = nullptr; }
  absl::Status Run();
  // While it is dead, does to its files what a reboot would.
  absl::Status LoseMemory() const;

  const std::string& address() const { return address_; }
  // The files that hold the chunks.
  std::string pool_file() const { return pool_folder_ + "/kvloft.data"; }
  std::string disk_file() const { return disk_folder_ + "/kvloft.data"; }
  // What the kernel has moved for it. Nothing where the kernel does not count that.
  std::optional<uint64_t> BytesReadFromDrives() const { return IoCounter("read_bytes:"); }
  std::optional<uint64_t> BytesWrittenToDrives() const { return IoCounter("write_bytes:"); }
  // Of all its threads, in the kernel too.
  absl::Duration CpuTime() const;
  // Its resident memory that no file backs, so without the pool.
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
