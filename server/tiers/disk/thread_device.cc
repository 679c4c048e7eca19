// A Device that makes blocking calls on a pool of threads, for systems that forbid io_uring.

#include "absl/time/clock.h"
#include "common/clock.h"
#include "common/file_io.h"
#include "common/mutex.h"
#include "common/thread_pool.h"
#include "server/tiers/disk/device.h"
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
    StartReady();
  }

  std::string Describe() const override { return "threads, " + cache_mode_; }

 private:
  void StartReady() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const absl::Time now = SteadyClock().Now();
    while (std::optional<IoRequest> request = queue_.Start(now)) {
      threads_.Post([this, request = *std::move(request)]() mutable { Run(request); });
    }
    const std::optional<absl::Duration> pause = queue_.Pause(now);
    if (!pause || std::exchange(pausing_, true)) return;
    threads_.Post([this, pause] {
      absl::SleepFor(*pause);
      MutexLock lock(mutex_);
      pausing_ = false;
      StartReady();
    });
  }

  void Run(IoRequest& request) {
    absl::Status status = request.write ? WriteAt(file_.get(), request.offset_bytes, request.bytes)
                                        : ReadAt(file_.get(), request.offset_bytes, request.bytes);
    {
      MutexLock lock(mutex_);
      queue_.Finish(request, SteadyClock().Now());
      StartReady();
    }
    request.done(std::move(status));
  }

  const UniqueFd file_;
  const std::string cache_mode_;
  Mutex mutex_{LockRank::kQueue};
  IoQueue queue_ ABSL_GUARDED_BY(mutex_){kThreads};
  bool pausing_ ABSL_GUARDED_BY(mutex_) = false;  // One more thread waits to start a write.
  ThreadPool threads_{"kvloft-disk", kThreads + 1};
};

}  // namespace

std::unique_ptr<Device> NewThreadDevice(UniqueFd file, const std::string& cache_mode) {
  return std::make_unique<ThreadDevice>(std::move(file), cache_mode);
}

}  // namespace kvloft
