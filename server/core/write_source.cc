#include "server/core/write_source.h"

#include <utility>

namespace kvloft {

WriteSource::WriteSource(std::vector<Bytes> pages, std::optional<uint64_t> checksum)
    : pages_(std::move(pages)) {
  if (checksum) Complete(*checksum);
}

std::optional<uint64_t> WriteSource::checksum() const {
  MutexLock lock(mutex_);
  return checksum_;
}

bool WriteSource::filling() const {
  MutexLock lock(mutex_);
  return filling_;
}

bool WriteSource::abandoned() const {
  MutexLock lock(mutex_);
  return !filling_ && !checksum_;
}

void WriteSource::Follow(Follower follower) {
  MutexLock lock(mutex_);
  follower(filled_bytes_, !filling_);
  if (filling_) followers_.push_back(std::move(follower));
}

void WriteSource::Advance(uint64_t filled_bytes) {
  MutexLock lock(mutex_);
  filled_bytes_ = filled_bytes;
  Notify();
}

void WriteSource::Complete(uint64_t checksum) {
  MutexLock lock(mutex_);
  filled_bytes_ = 0;
  for (const Bytes& span : pages_) filled_bytes_ += span.size();
  checksum_ = checksum;
  filling_ = false;
  Notify();
}

void WriteSource::Abandon() {
  MutexLock lock(mutex_);
  checksum_.reset();
  filling_ = false;
  Notify();
}

void WriteSource::Notify() {
  for (Follower& follower : followers_) follower(filled_bytes_, !filling_);
  if (!filling_) followers_.clear();
}

}  // namespace kvloft
