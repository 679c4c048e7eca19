// A Device with one io_uring and one thread that drives it. The ring also polls an eventfd, through
// which Submit wakes the thread.

#include <liburing.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <thread>

#include "absl/cleanup/cleanup.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "common/status.h"
#include "server/tiers/disk/device.h"
#include "server/tiers/disk/io_queue.h"

namespace kvloft {
namespace {

// The ring has two entries more than this: one for the eventfd, and one for the timeout that old
// kernels need. So io_uring_get_sqe always finds a free entry.
constexpr int kDepth = 126;

class UringDevice final : public Device {
 public:
  explicit UringDevice(std::string cache_mode) : cache_mode_(std::move(cache_mode)) {}

  ~UringDevice() override {
    if (!thread_.joinable()) return;
    {
      MutexLock lock(mutex_);
      closing_ = true;
      Wake();
    }
    thread_.join();
    io_uring_queue_exit(&ring_);
  }

  absl::Status Start(UniqueFd& file) {
    wake_ = UniqueFd(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wake_.valid()) return ErrnoError("cannot create an eventfd");
    if (const int error = io_uring_queue_init(kDepth + 2, &ring_, 0); error < 0) {
      return absl::ErrnoToStatus(-error, "io_uring is not available");
    }
    // This feature came in Linux 5.6, as did plain reads and writes.
    if ((ring_.features & IORING_FEAT_RW_CUR_POS) == 0) {
      io_uring_queue_exit(&ring_);
      return absl::UnimplementedError("io_uring is too old; it needs Linux 5.6");
    }
    file_ = std::move(file);
    absl::Cleanup exit_ring = [this] { io_uring_queue_exit(&ring_); };  // If no thread can start.
    thread_ = std::thread(&UringDevice::Run, this);
    std::move(exit_ring).Cancel();
    return absl::OkStatus();
  }

  void Submit(IoRequest request) override {
    MutexLock lock(mutex_);
    if (queue_.Add(std::move(request))) Wake();
  }

  std::string Describe() const override { return "io_uring, " + cache_mode_; }

 private:
  struct Started {
    IoRequest request;
    size_t moved_bytes = 0;
    bool refused = false;  // The kernel has answered EAGAIN.
  };

  void Wake() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (!std::exchange(awake_, true)) eventfd_write(wake_.get(), 1);
  }

  void Run() {
    pthread_setname_np(pthread_self(), "kvloft-uring");
    PreferShortTimeSlices();
    WatchWakeUps();
    for (std::optional<absl::Duration> pause; PrepareWaiting(pause);) {
      SubmitAndWait(pause);
      for (io_uring_cqe* entry = nullptr; io_uring_peek_cqe(&ring_, &entry) == 0;) {
        std::unique_ptr<Started> started(static_cast<Started*>(io_uring_cqe_get_data(entry)));
        const int result = entry->res;
        io_uring_cqe_seen(&ring_, entry);
        if (started == nullptr) {
          WatchWakeUps();
        } else {
          Complete(std::move(started), result);
        }
      }
    }
  }

  // Errors are ignored, because entries that were not submitted stay in the ring for the next call.
  void SubmitAndWait(std::optional<absl::Duration> at_most) {
    if (!at_most) {
      io_uring_submit_and_wait(&ring_, 1);
      return;
    }
    const timespec pause = absl::ToTimespec(*at_most);
    timeout_ = {pause.tv_sec, pause.tv_nsec};
    io_uring_cqe* first = nullptr;
    io_uring_submit_and_wait_timeout(&ring_, &first, 1, &timeout_, nullptr);
  }

  void WatchWakeUps() {
    eventfd_t ignored = 0;
    eventfd_read(wake_.get(), &ignored);
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_poll_add(entry, wake_.get(), POLLIN);
    io_uring_sqe_set_data(entry, nullptr);
  }

  // Puts every request that may start into the ring. Returns false when the thread may end.
  bool PrepareWaiting(std::optional<absl::Duration>& pause) {
    MutexLock lock(mutex_);
    const absl::Time now = SteadyClock().Now();
    while (std::optional<IoRequest> request = queue_.Start(now)) {
      Prepare(std::make_unique<Started>(Started{*std::move(request)}));
    }
    pause = queue_.Pause(now);
    awake_ = false;
    return !closing_ || !queue_.idle();
  }

  void Prepare(std::unique_ptr<Started> started) {
    const Bytes rest = started->request.bytes.subspan(started->moved_bytes);
    io_uring_sqe* entry = io_uring_get_sqe(&ring_);
    io_uring_prep_rw(started->request.write ? IORING_OP_WRITE : IORING_OP_READ, entry, file_.get(),
                     rest.data(), rest.size(),
                     started->request.offset_bytes + started->moved_bytes);
    // After EAGAIN, the request goes to a kernel worker, which can block, so that retries do not
    // spin.
    if (started->refused) io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
    io_uring_sqe_set_data(entry, started.release());
  }

  void Complete(std::unique_ptr<Started> started, int result) {
    IoRequest& request = started->request;
    if (result > 0) started->moved_bytes += result;
    if (result == -EAGAIN) started->refused = true;
    if (result == -EINTR || result == -EAGAIN ||
        (result > 0 && started->moved_bytes < request.bytes.size())) {
      Prepare(std::move(started));
      return;
    }
    {
      MutexLock lock(mutex_);
      queue_.Finish(request, SteadyClock().Now());
    }
    if (result < 0) {
      request.done(absl::ErrnoToStatus(-result, request.write ? "cannot write" : "cannot read"));
    } else {
      request.done(result == 0 ? absl::DataLossError("the file ends too soon") : absl::OkStatus());
    }
  }

  const std::string cache_mode_;
  UniqueFd file_;
  UniqueFd wake_;
  io_uring ring_{};              // The thread's alone while it runs.
  __kernel_timespec timeout_{};  // Before Linux 5.11 the ring may read it after the call.
  Mutex mutex_;
  IoQueue queue_ ABSL_GUARDED_BY(mutex_){kDepth};
  bool awake_ ABSL_GUARDED_BY(mutex_) = true;  // The thread will look at the queue again.
  bool closing_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> NewUringDevice(UniqueFd& file,
                                                       const std::string& cache_mode) {
  auto device = std::make_unique<UringDevice>(cache_mode);
  KVLOFT_RETURN_IF_ERROR(device->Start(file));
  return device;
}

}  // namespace kvloft
