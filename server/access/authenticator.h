// Tells from what a caller has proved which tenant it is. Any thread may call it.
#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "server/access/access_options.h"
#include "server/access/caller.h"
#include "server/access/keyring.h"

namespace kvloft {

// The process at the other end of a Unix socket, as it was when it connected.
struct UnixUser {
  uid_t uid = 0;
  std::vector<gid_t> groups;  // The primary one first.
};
absl::StatusOr<UnixUser> UserOfSocket(int socket);

struct Evidence {
  std::shared_ptr<const UnixUser> user;  // Null over TCP.
  std::optional<absl::string_view> token;
  std::vector<std::string> certificate_names;  // Of a certificate that TLS has verified.
};

class Authenticator {
 public:
  // `exposed` says whether a listener reaches beyond loopback. `keyring` must outlive it.
  Authenticator(const AccessOptions& options, const Keyring& keyring, bool exposed)
      : tenants_(options.tenants), keyring_(keyring), exposed_(exposed) {}

  // Unauthenticated if it is no tenant.
  absl::StatusOr<Caller> Identify(const Evidence& evidence) const;

 private:
  absl::StatusOr<const TenantOptions*> TenantOf(const Evidence& evidence) const;
  absl::StatusOr<const TenantOptions*> TenantOf(const UnixUser& user) const;

  const std::vector<TenantOptions> tenants_;
  // Root and the daemon's user, where no tenant names them. Engines often run as one of the two, so
  // they have no rights, not even those of a configured tenant of this name.
  const TenantOptions owner_{.name = kDefaultTenant};
  const Keyring& keyring_;
  const bool exposed_;
};

}  // namespace kvloft
