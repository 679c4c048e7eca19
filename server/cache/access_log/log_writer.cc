#include "server/cache/access_log/log_writer.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "common/clock.h"
#include "common/log.h"
#include "server/arena/format/access_log_name.h"
#include "server/cache/access_log/log_file.h"

namespace kvloft {
namespace {

// The pauses after a write. A kill loses the accesses of the pool's, and a reboot those of a
// drive's.
constexpr absl::Duration kPoolPause = absl::Milliseconds(10);
constexpr absl::Duration kDrivePause = absl::Seconds(1);
constexpr absl::Duration kRetryPause = absl::Seconds(5);
constexpr absl::Duration kHungWritePoll = absl::Milliseconds(100);

}  // namespace

// The thread shares the ownership of this, so that it can be abandoned.
class LogWriter::Loop {
 public:
  Loop(std::shared_ptr<AccessLog> log, std::string folder, Medium medium, uint64_t slack_bytes,
       absl::Duration timeout)
      : log_(std::move(log)),
        folder_(std::move(folder)),
        medium_(medium),
        slack_bytes_(slack_bytes),
        timeout_(timeout) {}

  void Run() {
    while (true) {
      const uint64_t version = log_->version();
      std::optional<uint64_t> files;
      {
        MutexLock lock(mutex_);
        if (stopping_) return;
        files = files_;
        writing_since_ = SteadyClock().Now();
      }
      const bool written = Write(files);
      Pause(version);
      do {
        log_->AwaitChange(version, kRetryPause);
      } while (written && log_->version() == version);
    }
  }

  void Follow(std::optional<uint64_t> files) {
    {
      MutexLock lock(mutex_);
      if (std::exchange(files_, files) == files) return;
    }
    log_->Wake();
  }

  void BeginFlush() {
    const uint64_t version = log_->version();
    MutexLock lock(mutex_);
    wanted_version_ = std::max(wanted_version_, version);
    changed_.SignalAll();
  }

  void AwaitFlush() {
    MutexLock lock(mutex_);
    const uint64_t version = wanted_version_;
    while (tried_version_ < version && !Hangs()) changed_.WaitFor(mutex_, kHungWritePoll);
  }

  Allowances TakeFormerAllowances() {
    MutexLock lock(mutex_);
    return std::exchange(former_allowances_, {});
  }

  // Returns false if the thread hangs. Otherwise it is about to end.
  bool Stop() {
    {
      MutexLock lock(mutex_);
      stopping_ = true;
      changed_.SignalAll();
    }
    log_->Wake();
    MutexLock lock(mutex_);
    while (writing_since_ && !Hangs()) changed_.WaitFor(mutex_, kHungWritePoll);
    return !writing_since_;
  }

 private:
  bool Hangs() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return writing_since_ && SteadyClock().Now() - *writing_since_ > timeout_;
  }

  // Returns false if the write should be tried again although the log has not changed.
  bool Write(std::optional<uint64_t> files) {
    if (std::exchange(written_files_, files) != files) {
      file_.reset();
      if (files) BeginFile();
    }
    if (!file_) return true;
    const absl::Status status = file_->Update(*log_);
    if (medium_ == Medium::kDrive) file_->Close();
    // Any other error is a fault of the storage, which its tier reports.
    if (absl::IsResourceExhausted(status) && !std::exchange(warned_, true)) {
      LogWarning(folder_, "/", kAccessLogName, ": ", status.message(), ", so a restart may forget ",
                 "the order of use and the write budgets; leave 20 MiB free beside the chunks");
    }
    return status.ok();
  }

  void BeginFile() {
    file_.emplace(folder_, slack_bytes_);
    // A drive that returns has an account that this process wrote, and has moved on from since.
    if (std::exchange(has_begun_, true)) return;
    auto header = LogHeader::Parse(LogFile::Read(folder_, LogHeader::kMaxBytes));
    MutexLock lock(mutex_);
    if (header.ok()) former_allowances_ = std::move(header->allowances);
  }

  // Ends a write, and lets changes gather until the next one is due or wanted.
  void Pause(uint64_t tried_version) {
    MutexLock lock(mutex_);
    writing_since_.reset();
    tried_version_ = tried_version;
    changed_.SignalAll();
    const absl::Time due =
        SteadyClock().Now() + (medium_ == Medium::kPool ? kPoolPause : kDrivePause);
    while (!stopping_ && wanted_version_ <= tried_version_) {
      if (!changed_.WaitFor(mutex_, due - SteadyClock().Now())) return;
    }
  }

  const std::shared_ptr<AccessLog> log_;
  const std::string folder_;
  const Medium medium_;
  const uint64_t slack_bytes_;
  const absl::Duration timeout_;

  // Only the thread uses these.
  std::optional<LogFile> file_;
  std::optional<uint64_t> written_files_;
  bool has_begun_ = false;
  bool warned_ = false;

  Mutex mutex_;
  CondVar changed_;
  std::optional<uint64_t> files_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Time> writing_since_ ABSL_GUARDED_BY(mutex_);
  // These are versions of the log.
  uint64_t wanted_version_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t tried_version_ ABSL_GUARDED_BY(mutex_) = 0;
  Allowances former_allowances_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

LogWriter::LogWriter(std::shared_ptr<AccessLog> log, std::string folder, Medium medium,
                     uint64_t slack_bytes, absl::Duration timeout)
    : loop_(
          std::make_shared<Loop>(std::move(log), std::move(folder), medium, slack_bytes, timeout)),
      thread_([loop = loop_] { loop->Run(); }) {
  pthread_setname_np(thread_.native_handle(), "kvloft-accesses");
}

LogWriter::~LogWriter() { loop_->Stop() ? thread_.join() : thread_.detach(); }

void LogWriter::Follow(std::optional<uint64_t> files) { loop_->Follow(files); }
void LogWriter::BeginFlush() { loop_->BeginFlush(); }
void LogWriter::AwaitFlush() { loop_->AwaitFlush(); }
Allowances LogWriter::TakeFormerAllowances() { return loop_->TakeFormerAllowances(); }

}  // namespace kvloft
