#include "server/plan/storage_probe.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>
#include <utility>

#include "absl/time/clock.h"
#include "common/file_io.h"
#include "common/mapping.h"
#include "common/scratch_file.h"
#include "common/status.h"
#include "workload/progress.h"
#include "workload/stopwatch.h"

namespace kvloft::plan {
namespace {

constexpr size_t kJobs = 16;
constexpr uint64_t kAlignmentBytes = 4 * kKiB;
constexpr uint64_t kMaxBlockBytes = 256 * kMiB;
constexpr size_t kMaxLatencies = 1 << 18;  // For each job.

class Job {
 public:
  Job(UniqueFd file, Mapping buffer, uint64_t blocks, uint64_t seed)
      : file_(std::move(file)), buffer_(std::move(buffer)), blocks_(blocks), random_(seed) {}

  // Reads of a hole would never reach the device, and zeros might be compressed.
  absl::Status Fill() {
    for (size_t offset = 0; offset < buffer_.size(); offset += sizeof(uint64_t)) Scramble(offset);
    KVLOFT_RETURN_IF_ERROR(ReserveSpace(file_.get(), 0, blocks_ * buffer_.size()));
    for (uint64_t block = 0; block < blocks_; ++block) KVLOFT_RETURN_IF_ERROR(Write(block));
    return fsync(file_.get()) == 0 ? absl::OkStatus() : ErrnoError("fsync");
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
      KVLOFT_RETURN_IF_ERROR(ReadAt(file_.get(), block * buffer_.size(), buffer_.bytes()));
      const double seconds = absl::ToDoubleSeconds(reading.elapsed());
      if (++reads <= kMaxLatencies) {
        read_seconds.push_back(seconds);
      } else if (const uint64_t place = random_() % reads; place < kMaxLatencies) {
        read_seconds[place] = seconds;
      }
    }
    return absl::OkStatus();
  }

  uint64_t reads = 0;
  uint64_t writes = 0;
  std::vector<double> read_seconds;  // A fair sample.

 private:
  void Scramble(size_t offset) {
    const uint64_t word = random_();
    std::memcpy(buffer_.data() + offset, &word, sizeof word);
  }

  absl::Status Write(uint64_t block) {
    // Or storage that deduplicates would have nothing to write.
    for (size_t offset = 0; offset < buffer_.size(); offset += kAlignmentBytes) Scramble(offset);
    return WriteAt(file_.get(), block * buffer_.size(), buffer_.bytes());
  }

  UniqueFd file_;
  Mapping buffer_;
  uint64_t blocks_;
  std::mt19937_64 random_;
};

// Runs `work` on every job at once, and `meanwhile` on this thread.
template <typename Work, typename Meanwhile>
absl::Status OnEach(std::vector<Job>& jobs, Work work, Meanwhile meanwhile) {
  std::vector<absl::Status> results(jobs.size());
  {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < jobs.size(); ++i) {
      threads.emplace_back([&, i] { results[i] = work(jobs[i]); });
    }
    meanwhile();
  }
  for (const absl::Status& result : results) KVLOFT_RETURN_IF_ERROR(result);
  return absl::OkStatus();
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

absl::StatusOr<StorageSpeed> ProbeFolders(const std::vector<std::string>& folders,
                                          uint64_t block_bytes, const ProbeOptions& options) {
  block_bytes = (block_bytes + kAlignmentBytes - 1) / kAlignmentBytes * kAlignmentBytes;
  if (block_bytes > kMaxBlockBytes) {
    return InvalidArgument("a block has ", FormatSize(block_bytes), "; lower --block-tokens");
  }
  std::vector<Job> jobs;
  for (size_t i = 0; i < kJobs; ++i) {
    KVLOFT_ASSIGN_OR_RETURN(UniqueFd file, OpenScratchFile(folders[i % folders.size()]));
    KVLOFT_RETURN_IF_ERROR(BypassPageCache(file.get()));
    KVLOFT_ASSIGN_OR_RETURN(Mapping buffer, Mapping::Anonymous(block_bytes));
    jobs.emplace_back(std::move(file), std::move(buffer),
                      std::max<uint64_t>(options.size_bytes / kJobs / block_bytes, 1), i);
  }
  ProgressBar progress("Timing " + folders[0], 100);
  KVLOFT_RETURN_IF_ERROR(WithContext("cannot write the scratch files, which take --probe-size",
                                     OnEach(
                                         jobs, [](Job& job) { return job.Fill(); },
                                         [&] { progress.Show(0, "writing scratch files"); })));
  const Stopwatch running;
  KVLOFT_RETURN_IF_ERROR(OnEach(
      jobs, [&](Job& job) { return job.Run(options.time); },
      [&] {
        for (absl::Duration past; (past = running.elapsed()) < options.time;) {
          progress.Show(100 * past / options.time);
          absl::SleepFor(std::min(options.time - past, absl::Milliseconds(200)));
        }
      }));
  return Summarise(jobs, block_bytes, running.elapsed());
}

}  // namespace kvloft::plan
