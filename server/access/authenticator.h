// Maps a caller's credentials (a token, a certificate or a Unix user) to its tenant. Any thread may
// call it.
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
  std::vector<gid_t> groups;  // The primary group comes first.
};
absl::StatusOr<UnixUser> UserOfSocket(int socket);

struct Evidence {
  std::shared_ptr<const UnixUser> user;  // It is null over TCP.
  std::optional<absl::string_view> token;
  std::vector<std::string> certificate_names;  // The names in a certificate that TLS has verified.
};

class Authenticator {
 public:
  // `exposed` says whether any listener reaches beyond loopback. `keyring` must outlive this
  // object.
  Authenticator(const AccessOptions& options, const Keyring& keyring, bool exposed)
      : tenants_(options.tenants), keyring_(keyring), exposed_(exposed) {}

  // Returns Unauthenticated if the caller belongs to no tenant.
  absl::StatusOr<Caller> Identify(const Evidence& evidence) const;

 private:
  absl::StatusOr<const TenantOptions*> TenantOf(const Evidence& evidence) const;
  absl::StatusOr<const TenantOptions*> TenantOf(const UnixUser& user) const;

  const std::vector<TenantOptions> tenants_;
  // The tenant of root and of the daemon's user, where no configured tenant names them. Engines
  // often run as one of the two, so it has no rights, even if a configured tenant of the same name
  // has.
  const TenantOptions owner_{.name = kDefaultTenant};
  const Keyring& keyring_;
  const bool exposed_;
};

}  // namespace kvloft
