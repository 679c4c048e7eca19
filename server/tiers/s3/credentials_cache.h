// Keeps keys at hand, and replaces them in the background before they expire, so a slow STS delays
// no call while the old ones last. Any thread may call it.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/clock.h"
#include "common/mutex.h"
#include "server/tiers/s3/credentials_providers.h"

namespace kvloft {

// A fetch under way shares its ownership, so nobody has to wait for one.
class CredentialsCache : public std::enable_shared_from_this<CredentialsCache> {
 public:
  explicit CredentialsCache(CredentialsProvider source) : source_(std::move(source)) {}

  const std::string& source_name() const { return source_.name; }

  // Waits for a fetch only if it has no usable keys.
  absl::StatusOr<AwsCredentials> Get();
  // The server has refused these. True if there are others by the time it returns.
  bool Replace(const AwsCredentials& refused);

 private:
  void StartFetch() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fetch();

  const CredentialsProvider source_;
  const SteadyClock clock_;
  Mutex mutex_;
  CondVar fetched_;
  bool fetching_ ABSL_GUARDED_BY(mutex_) = false;
  absl::StatusOr<AwsCredentials> keys_ ABSL_GUARDED_BY(mutex_);
  absl::Time last_fetch_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time refresh_at_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
  absl::Time expiry_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace kvloft
