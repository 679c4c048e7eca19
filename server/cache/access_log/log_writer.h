// Keeps the access log's file in one folder up to date, on a thread of its own, so that no call of
// a client waits for it and a drive that hangs holds up nothing else. Any thread may call it, with
// no lock held.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>

#include "absl/time/time.h"
#include "server/cache/access_log/access_log.h"

namespace kvloft {

class LogWriter {
 public:
  // A drive is written less often than the pool, and its file is open only during a write, so that
  // it can be unmounted.
  enum class Medium : uint8_t { kPool, kDrive };

  // See LogFile for `slack_bytes`. A write that takes longer than `timeout` counts as hanging.
  LogWriter(std::shared_ptr<AccessLog> log, std::string folder, Medium medium, uint64_t slack_bytes,
            absl::Duration timeout);
  // Abandons the thread if it hangs.
  ~LogWriter();

  // `files` is a number that changes whenever the folder has been given new files. Without one the
  // folder is out of service and may be somebody else's, so nothing is written. That holds at
  // first.
  void Follow(std::optional<uint64_t> files);
  // Has the thread write now. AwaitFlush returns when it has tried to, or if it hangs.
  void BeginFlush();
  void AwaitFlush();
  // Returns the allowances that were in the file before its first write, and then forgets them.
  Allowances TakeFormerAllowances();

 private:
  class Loop;

  const std::shared_ptr<Loop> loop_;
  std::thread thread_;
};

}  // namespace kvloft
