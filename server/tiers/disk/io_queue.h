// The I/O scheduler of a device: it decides which waiting request starts next. It is not
// thread-safe, so the device calls it under a lock.
//
// Reads have priority. A write cannot be cancelled once it has started, and a read behind 16 writes
// takes over ten times as long as one behind a single write. So while there are reads, and for a
// while after, only a few writes are in flight. While reads follow each other closely, writes are
// also limited to a fixed rate, or they would fill every gap between them.
//
// There is one queue of reads for each size of chunk. These are served round-robin, so that one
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
  // The most bytes of reads in flight. That keeps a fast drive busy for a millisecond, in case the
  // device's thread has to wait for a core.
  static constexpr uint64_t kReadBytes = 16 * kMiB;
  static constexpr uint64_t kWriteBytesAlone = 32 * kMiB;
  static constexpr absl::Duration kTrickleAfterRead = absl::Seconds(1);
  static constexpr uint64_t kWriteBytesBesideReads = 2 * kMiB;
  // This is longer than a client takes between two small loads.
  static constexpr absl::Duration kPaceAfterRead = absl::Milliseconds(1);
  static constexpr uint64_t kPacedBytesPerSecond = kGiB;

  explicit IoQueue(int depth) : depth_(depth) {}

  bool idle() const { return reads_.empty() && writes_.empty() && started() == 0; }

  // Queues the request. Returns false if it certainly cannot start before another one ends.
  bool Add(IoRequest request) {
    const bool may_start = request.write || reading_bytes_ < kReadBytes;
    std::deque<IoRequest>& queue = request.write ? writes_ : reads_[request.chunk_bytes];
    queue.push_back(std::move(request));
    return may_start;
  }

  std::optional<IoRequest> Start(absl::Time now) {
    if (started_reads_ > 0 || !reads_.empty()) last_read_ = now;
    if (started() == depth_) return std::nullopt;
    const bool may_write = !writes_.empty() && IsUnderWriteLimit(now) && now >= WritesPausedUntil();
    const bool write_is_starved = may_write && started_writes_ == 0;
    if (!reads_.empty() && !write_is_starved && reading_bytes_ < kReadBytes) return StartRead();
    return may_write ? std::optional(StartWrite(now)) : std::nullopt;
  }

  // After Start has returned nothing, this says when to call it again, unless a request is added or
  // ends first. It returns nothing if no timer is needed.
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

  bool IsUnderWriteLimit(absl::Time now) const {
    const bool trickles = now < last_read_ + kTrickleAfterRead;
    return writing_bytes_ < (trickles ? kWriteBytesBesideReads : kWriteBytesAlone);
  }

  absl::Time WritesPausedUntil() const {
    return std::min(next_paced_write_, last_read_ + kPaceAfterRead);
  }

  IoRequest StartWrite(absl::Time now) {
    const uint64_t size_bytes = writes_.front().bytes.size();
    ++started_writes_;
    writing_bytes_ += size_bytes;
    // This is a token bucket. A write that starts late earns credit of up to kPaceAfterRead, and
    // writes that were not paced do not delay later ones.
    next_paced_write_ = std::clamp(next_paced_write_, now - kPaceAfterRead, now) +
                        absl::Seconds(size_bytes) / kPacedBytesPerSecond;
    return Pop(writes_);
  }

  IoRequest StartRead() {
    auto queue = reads_.upper_bound(last_size_bytes_);
    if (queue == reads_.end()) queue = reads_.begin();
    last_size_bytes_ = queue->first;
    IoRequest request = Pop(queue->second);
    if (queue->second.empty()) reads_.erase(queue);
    ++started_reads_;
    reading_bytes_ += request.bytes.size();
    return request;
  }

  const int depth_;
  // The key is the size of the chunk. No queue is empty.
  std::map<uint64_t, std::deque<IoRequest>> reads_;
  uint64_t last_size_bytes_ = 0;
  std::deque<IoRequest> writes_;
  int started_reads_ = 0;
  int started_writes_ = 0;
  uint64_t reading_bytes_ = 0;
  uint64_t writing_bytes_ = 0;
  absl::Time last_read_ = absl::InfinitePast();
  // The time at which the writes so far would have ended at the paced rate.
  absl::Time next_paced_write_ = absl::InfinitePast();
};

}  // namespace kvloft
