// The pages from which a tier writes one chunk. Any thread may call it.
//
// The chunk is usually whole. But a store may hand it over while it is still copying into the
// pages, so that the copy and the write overlap. The tier then writes each leading part that has
// been filled, and commits the chunk only if it gets a checksum in the end.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "common/mapping.h"
#include "common/mutex.h"

namespace kvloft {

class WriteSource {
 public:
  // `filled_bytes` counts from the start of the pages, and those bytes will not change again.
  // `last` is true in exactly one call, the final one.
  using Follower = absl::AnyInvocable<void(uint64_t filled_bytes, bool last)>;

  // `pages` are page-aligned, and add up to the chunk's size rounded up to a page. Without a
  // checksum they are yet to be filled, and Complete or Abandon must follow.
  explicit WriteSource(std::vector<Bytes> pages, std::optional<uint64_t> checksum = std::nullopt);

  // The tier's side.
  const std::vector<Bytes>& pages() const { return pages_; }
  // Set if the chunk is whole and has not been abandoned. It waits for a follower that is running.
  std::optional<uint64_t> checksum() const;
  bool filling() const;
  bool abandoned() const;
  // Calls `follower` now and after each change, under this object's lock. So it may only queue
  // work.
  void Follow(Follower follower);

  // The store's side.
  void Advance(uint64_t filled_bytes);
  // All pages are filled, the padding too, and are known to hold the right bytes.
  void Complete(uint64_t checksum);
  // The store has failed. It may come after Complete.
  void Abandon();

 private:
  void Notify() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::vector<Bytes> pages_;
  mutable Mutex mutex_{LockRank::kWriteSource};
  uint64_t filled_bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<uint64_t> checksum_ ABSL_GUARDED_BY(mutex_);
  bool filling_ ABSL_GUARDED_BY(mutex_) = true;
  std::vector<Follower> followers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kvloft
