// Blocking I/O on a pool of threads, for where io_uring is forbidden.

#include "common/clock.h"
#include "common/file_io.h"
#include "common/mutex.h"
#include "common/workers.h"
#include "server/tiers/disk/engines.h"
#include "server/tiers/disk/io_queue.h"

namespace kvloft {
namespace {

constexpr int kThreads = 16;

class ThreadDevice final : public Device {
 public:
  ThreadDevice(UniqueFd file, std::string cache_mode)
      : file_(std::move(file)), cache_mode_(std::move(cache_mode)) {}

  void Submit(IoRequest request) override {
    MutexLock lock(mutex_);
    queue_.Add(std::move(request));
    StartWhatMay();
  }

  std::string Describe() const override { return "threads, " + cache_mode_; }

 private:
  void StartWhatMay() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (std::optional<IoRequest> request = queue_.Start(SteadyClock().Now())) {
      threads_.Post([this, request = *std::move(request)]() mutable { Run(request); });
    }
  }

  void Run(IoRequest& request) {
    absl::Status status = request.write ? WriteAt(file_.get(), request.offset_bytes, request.bytes)
                                        : ReadAt(file_.get(), request.offset_bytes, request.bytes);
    {
      MutexLock lock(mutex_);
      queue_.Finish(request);
      StartWhatMay();
    }
    request.done(std::move(status));
  }

  const UniqueFd file_;
  const std::string cache_mode_;
  Mutex mutex_;
  IoQueue queue_ ABSL_GUARDED_BY(mutex_){kThreads};
  Workers threads_{"kvloft-disk", kThreads};
};

}  // namespace

std::unique_ptr<Device> NewThreadDevice(UniqueFd file, const std::string& cache_mode) {
  return std::make_unique<ThreadDevice>(std::move(file), cache_mode);
}

}  // namespace kvloft
