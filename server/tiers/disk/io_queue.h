// Decides which of a device's waiting requests may start. Not thread-safe.
//
// Reads go first. While there are any, and for a while after, writes only trickle: a read behind 16
// writes takes over ten times as long as one behind a single write, and none can be called back.
// While reads follow each other closely, writes are also paced, or they would fill every gap.
// Reads of each size of chunk have a line of their own, and the lines take turns, so that one
// model's small chunks do not wait for another's large ones.
#pragma once

#include <algorithm>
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
  // Longer than a client takes from one small load to the next.
  static constexpr absl::Duration kPaceAfterRead = absl::Milliseconds(1);
  static constexpr uint64_t kPacedBytesPerSecond = kGiB;

  explicit IoQueue(int depth) : depth_(depth) {}

  bool idle() const { return reads_.empty() && writes_.empty() && started() == 0; }

  // False if it cannot start before another ends.
  bool Add(IoRequest request) {
    const bool may_start = request.write || reading_bytes_ < kReadBytes;
    std::deque<IoRequest>& line = request.write ? writes_ : reads_[request.chunk_bytes];
    line.push_back(std::move(request));
    return may_start;
  }

  std::optional<IoRequest> Start(absl::Time now) {
    if (started_reads_ > 0 || !reads_.empty()) last_read_ = now;
    if (started() == depth_) return std::nullopt;
    const bool may_write = !writes_.empty() && HasRoomToWrite(now) && now >= WritesPausedUntil();
    const bool write_is_starved = may_write && started_writes_ == 0;
    if (!reads_.empty() && !write_is_starved && reading_bytes_ < kReadBytes) return StartRead();
    return may_write ? std::optional(StartWrite(now)) : std::nullopt;
  }

  // After Start has given nothing: when to ask again, if no request is added or ends before.
  std::optional<absl::Duration> Pause(absl::Time now) const {
    if (writes_.empty() || now >= WritesPausedUntil()) return std::nullopt;
    return WritesPausedUntil() - now;
  }

  void Finish(const IoRequest& request, absl::Time now) {
    --(request.write ? started_writes_ : started_reads_);
    (request.write ? writing_bytes_ : reading_bytes_) -= request.bytes.size();
    if (!request.write) last_read_ = now;
  }

 private:
  int started() const { return started_reads_ + started_writes_; }

  static IoRequest Pop(std::deque<IoRequest>& queue) {
    IoRequest request = std::move(queue.front());
    queue.pop_front();
    return request;
  }

  bool HasRoomToWrite(absl::Time now) const {
    const bool trickles = now < last_read_ + kTrickleAfterRead;
    return writing_bytes_ < (trickles ? kWriteBytesBesideReads : kWriteBytesAlone);
  }

  absl::Time WritesPausedUntil() const {
    return std::min(paid_until_, last_read_ + kPaceAfterRead);
  }

  IoRequest StartWrite(absl::Time now) {
    const uint64_t size_bytes = writes_.front().bytes.size();
    ++started_writes_;
    writing_bytes_ += size_bytes;
    // A late start is made up for, and writes that were not paced leave no debt.
    paid_until_ = std::clamp(paid_until_, now - kPaceAfterRead, now) +
                  absl::Seconds(size_bytes) / kPacedBytesPerSecond;
    return Pop(writes_);
  }

  IoRequest StartRead() {
    auto line = reads_.upper_bound(last_line_);
    if (line == reads_.end()) line = reads_.begin();
    last_line_ = line->first;
    IoRequest request = Pop(line->second);
    if (line->second.empty()) reads_.erase(line);
    ++started_reads_;
    reading_bytes_ += request.bytes.size();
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
  absl::Time last_read_ = absl::InfinitePast();
  absl::Time paid_until_ =
      absl::InfinitePast();  // When the writes so far are due at the paced rate.
};

}  // namespace kvloft
