// An empty place for a shared tier, and what it does without kvloft. What the tier leaves in it
// goes with the object.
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

  // The keys of --tier that say where it is.
  virtual std::string Place() const = 0;
  // NAME=VALUE, for libslow_storage.so to know it by.
  virtual std::vector<std::string> Environment() const { return {}; }

  virtual std::string BaselineName() const = 0;
  // The baseline's time for `size_bytes` of the tier's packs, with `depth` reads in flight.
  virtual absl::StatusOr<absl::Duration> TimeBaseline(uint64_t size_bytes, uint32_t depth) = 0;
};

// Creates a new prefix in a bucket. Its baseline is a plain parallel download with libcurl.
absl::StatusOr<std::unique_ptr<SharedStorage>> CreateScratchBucket(const SharedOptions& options);

}  // namespace kvloft::bench
