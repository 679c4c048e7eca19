// What a TLS listener shows, and whom it trusts.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/access/access_options.h"

namespace kvloft {

// As PEM.
struct Certificates {
  std::string chain;
  std::string key;
  std::string client_ca;  // Empty without mutual TLS.

  friend bool operator==(const Certificates&, const Certificates&) = default;
};

// InvalidArgument unless each file is whole and the key is the certificate's.
absl::StatusOr<Certificates> ReadCertificates(const AccessOptions& options);

}  // namespace kvloft
