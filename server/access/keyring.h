// The daemon's certificates and its tenants' tokens, from the last valid version of each file. Any
// thread may call it.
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
  // Returns InvalidArgument if a file is unusable, or if two tenants share a token.
  static absl::StatusOr<std::unique_ptr<Keyring>> Open(AccessOptions options);

  // Reads the files again. An unusable file changes nothing, and is logged once. Only one thread at
  // a time may call this.
  void Reload();

  // Returns null without TLS. The pointer changes whenever the files do.
  std::shared_ptr<const Certificates> certificates() const;
  // Returns null unless exactly one tenant has the token. It compares digests in constant time, so
  // its timing reveals nothing about any token.
  const TenantOptions* TenantOf(absl::string_view token) const;

 private:
  struct Tokens {
    std::vector<IdBytes> digests;
    size_t shortest_bytes = 0;
  };

  explicit Keyring(AccessOptions options);
  // Each returns whether anything has changed.
  absl::StatusOr<bool> LoadCertificates();
  absl::StatusOr<bool> LoadTokens(size_t tenant);
  absl::Status CheckTokensDiffer() const;

  const AccessOptions options_;
  // The last status of each tenant's token file, and then that of the certificates. Only Reload
  // uses it, to log each problem once.
  std::vector<absl::Status> problems_;

  mutable Mutex mutex_;
  std::shared_ptr<const Certificates> certificates_ ABSL_GUARDED_BY(mutex_);
  std::vector<Tokens> tokens_ ABSL_GUARDED_BY(mutex_);  // It is indexed like the tenants.
};

}  // namespace kvloft
