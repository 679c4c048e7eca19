// The daemon's certificates and its tenants' tokens, as their files last had them whole. Any thread
// may call it.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/id.h"
#include "common/mutex.h"
#include "server/access/access_options.h"
#include "server/access/certificates.h"

namespace kvloft {

class Keyring {
 public:
  // InvalidArgument if a file is unusable, or two tenants have one token.
  static absl::StatusOr<std::unique_ptr<Keyring>> Open(AccessOptions options);

  // Reads the files again, for one thread at a time. One that is unusable changes nothing, and is
  // logged once.
  void Reload();

  // Null without TLS. The pointer changes when the files do.
  std::shared_ptr<const Certificates> certificates() const;
  // Null unless exactly one tenant has the token. Its time tells nothing of any token.
  const TenantOptions* TenantOf(absl::string_view token) const;

 private:
  struct Tokens {
    std::vector<IdBytes> digests;
    size_t shortest_bytes = 0;
  };

  explicit Keyring(AccessOptions options);
  // Each says whether anything has changed.
  absl::StatusOr<bool> LoadCertificates();
  absl::StatusOr<bool> LoadTokens(size_t tenant);
  absl::Status CheckTokensDiffer() const;

  const AccessOptions options_;
  // What was last logged of each tenant's file, and then of the certificates. Only for Reload.
  std::vector<absl::Status> problems_;

  mutable Mutex mutex_;
  std::shared_ptr<const Certificates> certificates_ ABSL_GUARDED_BY(mutex_);
  std::vector<Tokens> tokens_ ABSL_GUARDED_BY(mutex_);  // By tenant.
};

}  // namespace kvloft
