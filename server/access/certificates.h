// Reads and validates the TLS files: the listener's certificate and key, and the authorities that
// it trusts.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/access/access_options.h"

namespace kvloft {

// Each field holds PEM text.
struct Certificates {
  std::string chain;
  std::string key;
  std::string client_ca;  // It is empty without mutual TLS.

  friend bool operator==(const Certificates&, const Certificates&) = default;
};

// Returns InvalidArgument unless each file is complete and the key matches the certificate.
absl::StatusOr<Certificates> ReadCertificates(const AccessOptions& options);

}  // namespace kvloft
