// Decides which of a device's waiting requests may start. Not thread-safe.
//
// Reads go first. While there are any, and for a while after, writes only trickle: a read behind 16
// writes takes over ten times as long as one behind a single write, and none can be called back.
// Reads of each size of chunk have a line of their own, and the lines take turns, so that one
// model's small chunks do not wait for another's large ones.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "common/size.h"
#include "server/tiers/disk/device.h"

namespace kvloft {

class IoQueue {
 public:
  // Keeps a fast drive busy for a millisecond, while its thread waits for a core.
  static constexpr uint64_t kReadBytes = 16 * kMiB;
  static constexpr uint64_t kWriteBytesAlone = 32 * kMiB;
  static constexpr absl::Duration kTrickleAfterRead = absl::Seconds(1);
  static constexpr uint64_t kWriteBytesBesideReads = 2 * kMiB;

  explicit IoQueue(int depth) : depth_(depth) {}

  bool idle() const { return reads_.empty() && writes_.empty() && started() == 0; }

  void Add(IoRequest request) {
    std::deque<IoRequest>& line = request.write ? writes_ : reads_[request.chunk_bytes];
    line.push_back(std::move(request));
  }

  std::optional<IoRequest> Start(absl::Time now) {
    if (started_reads_ > 0 || !reads_.empty()) trickle_until_ = now + kTrickleAfterRead;
    if (started() == depth_) return std::nullopt;
    const bool write_is_starved = !writes_.empty() && started_writes_ == 0;
    if (!reads_.empty() && !write_is_starved && reading_bytes_ < kReadBytes) {
      ++started_reads_;
      IoRequest request = PopRead();
      reading_bytes_ += request.bytes.size();
      return request;
    }
    const uint64_t limit_bytes = now < trickle_until_ ? kWriteBytesBesideReads : kWriteBytesAlone;
    if (writes_.empty() || writing_bytes_ >= limit_bytes) return std::nullopt;
    ++started_writes_;
    writing_bytes_ += writes_.front().bytes.size();
    return Pop(writes_);
  }

  void Finish(const IoRequest& request) {
    --(request.write ? started_writes_ : started_reads_);
    (request.write ? writing_bytes_ : reading_bytes_) -= request.bytes.size();
  }

 private:
  int started() const { return started_reads_ + started_writes_; }

  static IoRequest Pop(std::deque<IoRequest>& queue) {
    IoRequest request = std::move(queue.front());
    queue.pop_front();
    return request;
  }

  IoRequest PopRead() {
    auto line = reads_.upper_bound(last_line_);
    if (line == reads_.end()) line = reads_.begin();
    last_line_ = line->first;
    IoRequest request = Pop(line->second);
    if (line->second.empty()) reads_.erase(line);
    return request;
  }

  const int depth_;
  std::map<uint64_t, std::deque<IoRequest>> reads_;  // By the size of the chunk. None is empty.
  uint64_t last_line_ = 0;
  std::deque<IoRequest> writes_;
  int started_reads_ = 0;
  int started_writes_ = 0;
  uint64_t reading_bytes_ = 0;
  uint64_t writing_bytes_ = 0;
  absl::Time trickle_until_ = absl::InfinitePast();
};

}  // namespace kvloft
