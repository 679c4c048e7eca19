// A new prefix in a bucket, whose baseline is a plain parallel download with libcurl.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "bench/shared_storage.h"

namespace kvloft::bench {

absl::StatusOr<std::unique_ptr<SharedStorage>> CreateScratchBucket(const SharedOptions& options);

}  // namespace kvloft::bench
