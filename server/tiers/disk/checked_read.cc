#include "server/tiers/disk/checked_read.h"

#include <cstring>
#include <utility>

namespace kvloft {

CheckedRead::CheckedRead(ThreadPool& checksum_pool, Pin pin, std::vector<Bytes> parts,
                         Tier::ReadDone done)
    : checksum_pool_(checksum_pool),
      parts_(std::move(parts)),
      pin_(std::move(pin)),
      done_(std::move(done)),
      arrived_(parts_.size()) {
  checksum_.Expect(pin_.chunk());
}

void CheckedRead::Arrived(size_t part, const absl::Status& status) {
  {
    MutexLock lock(mutex_);
    arrived_[part] = true;
    status_.Update(status);
    // If an earlier part is missing or being checked, the task for that part goes on to this one.
    if (part != next_) return;
  }
  checksum_pool_.Post([self = shared_from_this()] { self->CheckArrived(); });
}

void CheckedRead::CheckArrived() {
  mutex_.Lock();
  for (; next_ < parts_.size() && arrived_[next_]; ++next_) {
    const Bytes part = parts_[next_];
    mutex_.Unlock();
    checksum_.Add(part);
    mutex_.Lock();
  }
  const bool ended = next_ == parts_.size();
  const absl::Status status = status_;
  mutex_.Unlock();
  if (ended) Finish(status);
}

void CheckedRead::Finish(const absl::Status& status) {
  ReadResult result{pin_.placement().checksum, pin_.OriginForPool()};
  if (checksum_.Of(0) == result.checksum) {
    result.verified_bytes = pin_.chunk().size_bytes;
  } else {
    // After a power loss these may be the bytes of a purged chunk, and the purge may already have
    // erased the pool. The drive's erasing waits for the pin, so they are gone before the purge
    // ends.
    for (const Bytes part : parts_) std::memset(part.data(), 0, part.size());
  }
  pin_ = {};
  std::exchange(done_, nullptr)(status.ok() ? absl::StatusOr<ReadResult>(result) : status);
}

}  // namespace kvloft
