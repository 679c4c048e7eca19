#include "planner/storage_probe.h"

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <future>
#include <random>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "common/file_io.h"
#include "common/scratch_file.h"
#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::plan {
namespace {

constexpr size_t kJobs = 16;
constexpr uint64_t kAlignmentBytes = 4 * kKiB;
constexpr uint64_t kMaxBlockBytes = 256 * kMiB;
constexpr size_t kMaxLatencies = 1 << 18;  // The limit is for each job.

class ScratchFile final : public Scratch {
 public:
  explicit ScratchFile(UniqueFd file) : file_(std::move(file)) {}

  absl::Status Write(uint64_t block, ConstBytes bytes) override {
    return WriteAt(file_.get(), block * bytes.size(), bytes);
  }
  absl::Status Read(uint64_t block, Bytes bytes) override {
    return ReadAt(file_.get(), block * bytes.size(), bytes);
  }
  absl::Status Settle() override {
    return fsync(file_.get()) == 0 ? absl::OkStatus() : ErrnoError("fsync");
  }

 private:
  UniqueFd file_;
};

class Job {
 public:
  Job(std::unique_ptr<Scratch> scratch, Mapping buffer, uint64_t blocks, uint64_t seed)
      : scratch_(std::move(scratch)), buffer_(std::move(buffer)), blocks_(blocks), random_(seed) {}

  // Fills the storage with random data, because reads of a hole would never reach the device, and
  // zeros might be compressed.
  absl::Status Fill() {
    for (size_t offset = 0; offset < buffer_.size(); offset += sizeof(uint64_t)) Scramble(offset);
    for (uint64_t block = 0; block < blocks_; ++block) KVLOFT_RETURN_IF_ERROR(Write(block));
    return scratch_->Settle();
  }

  absl::Status Run(absl::Duration time) {
    for (const Stopwatch running; running.elapsed() < time || reads == 0;) {
      const uint64_t block = random_() % blocks_;
      if (random_() % 4 == 0) {
        KVLOFT_RETURN_IF_ERROR(Write(block));
        ++writes;
        continue;
      }
      const Stopwatch reading;
      KVLOFT_RETURN_IF_ERROR(scratch_->Read(block, buffer_.bytes()));
      const double seconds = absl::ToDoubleSeconds(reading.elapsed());
      if (++reads <= kMaxLatencies) {
        read_seconds.push_back(seconds);
      } else if (const uint64_t place = random_() % reads; place < kMaxLatencies) {
        read_seconds[place] = seconds;
      }
    }
    return absl::OkStatus();
  }

  void Remove() { scratch_.reset(); }

  uint64_t reads = 0;
  uint64_t writes = 0;
  std::vector<double> read_seconds;  // A uniform sample, by reservoir sampling.

 private:
  void Scramble(size_t offset) {
    const uint64_t word = random_();
    std::memcpy(buffer_.data() + offset, &word, sizeof word);
  }

  absl::Status Write(uint64_t block) {
    // Change every page, or storage that deduplicates would have nothing to write.
    for (size_t offset = 0; offset < buffer_.size(); offset += kAlignmentBytes) Scramble(offset);
    return scratch_->Write(block, buffer_.bytes());
  }

  std::unique_ptr<Scratch> scratch_;
  Mapping buffer_;
  uint64_t blocks_;
  std::mt19937_64 random_;
};

// Runs `work` on all jobs in parallel, and calls `meanwhile` periodically on this thread until they
// end.
absl::Status OnEach(std::vector<Job>& jobs, absl::FunctionRef<absl::Status(Job&)> work,
                    absl::FunctionRef<void()> meanwhile) {
  std::vector<std::future<absl::Status>> results;
  results.reserve(jobs.size());
  for (Job& job : jobs) results.push_back(std::async(std::launch::async, work, std::ref(job)));
  absl::Status status;
  for (std::future<absl::Status>& result : results) {
    while (result.wait_for(std::chrono::milliseconds(200)) != std::future_status::ready)
      meanwhile();
    status.Update(result.get());
  }
  return status;
}

StorageSpeed Summarise(const std::vector<Job>& jobs, uint64_t block_bytes, absl::Duration time) {
  uint64_t reads = 0;
  uint64_t writes = 0;
  std::vector<double> seconds;
  for (const Job& job : jobs) {
    reads += job.reads;
    writes += job.writes;
    seconds.insert(seconds.end(), job.read_seconds.begin(), job.read_seconds.end());
  }
  std::ranges::sort(seconds);
  return {.read_bytes_per_second = BytesPerSecond(reads * block_bytes, time),
          .write_bytes_per_second = BytesPerSecond(writes * block_bytes, time),
          .p50_seconds = seconds[seconds.size() / 2],
          .p99_seconds = seconds[seconds.size() * 99 / 100]};
}

}  // namespace

absl::StatusOr<std::unique_ptr<Scratch>> ScratchInFolder(const std::string& folder) {
  KVLOFT_ASSIGN_OR_RETURN(UniqueFd file, OpenScratchFile(folder));
  KVLOFT_RETURN_IF_ERROR(WithContext(folder, BypassPageCache(file.get())));
  return std::make_unique<ScratchFile>(std::move(file));
}

absl::StatusOr<StorageSpeed> ProbeStorage(const std::string& name, OpenScratch open,
                                          uint64_t block_bytes, const ProbeOptions& options) {
  block_bytes = (block_bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
  if (block_bytes > kMaxBlockBytes) {
    return InvalidArgument("a block has ", FormatSize(block_bytes), "; lower --block-tokens");
  }
  std::vector<Job> jobs;
  const absl::Cleanup remove_side_by_side = [&jobs] {
    const auto remove = [](Job& job) {
      job.Remove();
      return absl::OkStatus();
    };
    OnEach(jobs, remove, [] {}).IgnoreError();
  };
  // With fixed seeds every run would have the same bursts of writes, and so the same error.
  std::random_device seeds;
  for (size_t i = 0; i < kJobs; ++i) {
    KVLOFT_ASSIGN_OR_RETURN(std::unique_ptr<Scratch> scratch, open(i));
    KVLOFT_ASSIGN_OR_RETURN(Mapping buffer, Mapping::Anonymous(block_bytes));
    jobs.emplace_back(std::move(scratch), std::move(buffer),
                      std::max<uint64_t>(options.size_bytes / kJobs / block_bytes, 1), seeds());
  }
  ProgressBar progress("Timing " + name, 100);
  KVLOFT_RETURN_IF_ERROR(OnEach(
      jobs, [](Job& job) { return job.Fill(); },
      [&] { progress.Show(0, "writing scratch data"); }));
  const Stopwatch running;
  KVLOFT_RETURN_IF_ERROR(OnEach(
      jobs, [&](Job& job) { return job.Run(options.time); },
      [&] { progress.Show(100 * running.elapsed() / options.time); }));
  return Summarise(jobs, block_bytes, running.elapsed());
}

}  // namespace kvloft::plan
