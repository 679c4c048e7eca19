// Empty scratch storage for a shared tier, and a baseline that reads it without kvloft. Destroying
// the object removes whatever the tier left in it.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "bench/shared.h"

namespace kvloft::bench {

class SharedStorage {
 public:
  static absl::StatusOr<std::unique_ptr<SharedStorage>> Create(const SharedOptions& options);
  virtual ~SharedStorage() = default;

  // Returns the keys of --tier that locate the storage.
  virtual std::string Place() const = 0;
  // Returns the NAME=VALUE entries by which libslow_storage.so recognises the storage.
  virtual std::vector<std::string> Environment() const { return {}; }

  virtual std::string BaselineName() const = 0;
  // Times the baseline as it reads `size_bytes` of the tier's packs, with `depth` reads in flight.
  virtual absl::StatusOr<absl::Duration> TimeBaseline(uint64_t size_bytes, uint32_t depth) = 0;
};

// Creates a new prefix in a bucket. Its baseline is a plain parallel download with libcurl.
absl::StatusOr<std::unique_ptr<SharedStorage>> CreateScratchBucket(const SharedOptions& options);

}  // namespace kvloft::bench
