#include "server/access/authenticator.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/escaping.h"
#include "common/status.h"

namespace kvloft {
namespace {

constexpr size_t kMaxQuotedBytes = 256;

template <typename Values>
bool Overlap(const Values& some, const Values& others) {
  return std::ranges::find_first_of(some, others) != some.end();
}

template <typename... Parts>
absl::Status Unauthenticated(const Parts&... message) {
  return absl::UnauthenticatedError(absl::StrCat(message...));
}

}  // namespace

absl::StatusOr<UnixUser> UserOfSocket(int socket) {
  ucred peer{};
  socklen_t size_bytes = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size_bytes) != 0) {
    return ErrnoError("cannot tell which user has connected");
  }
  UnixUser user{.uid = peer.uid, .groups = {peer.gid}};
  // The first call only asks for the size. A kernel without SO_PEERGROUPS leaves it at 0.
  size_bytes = 0;
  getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size_bytes);
  std::vector<gid_t> others(size_bytes / sizeof(gid_t));
  if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, others.data(), &size_bytes) == 0) {
    user.groups.insert(user.groups.end(), others.begin(), others.end());
  }
  return user;
}

absl::StatusOr<Caller> Authenticator::Identify(const Evidence& evidence) const {
  const bool local = evidence.user != nullptr;
  if (tenants_.empty()) {
    return Caller{kDefaultTenant, /*admin=*/local || !exposed_, /*peer=*/true, local};
  }
  KVLOFT_ASSIGN_OR_RETURN(const TenantOptions* tenant, TenantOf(evidence));
  return Caller{tenant->name, tenant->admin, tenant->peer, local};
}

absl::StatusOr<const TenantOptions*> Authenticator::TenantOf(const Evidence& evidence) const {
  if (evidence.token) {
    if (const TenantOptions* tenant = keyring_.TenantOf(*evidence.token)) return tenant;
    return Unauthenticated("the token is no tenant's; send one from the tenant's token-file");
  }
  if (evidence.user != nullptr) return TenantOf(*evidence.user);
  if (evidence.certificate_names.empty()) {
    return Unauthenticated("the daemon has tenants, and the call has no token or certificate; set ",
                           "KVLOFT_TOKEN_FILE, or KVLOFT_TLS_CERT and KVLOFT_TLS_KEY");
  }
  for (const TenantOptions& tenant : tenants_) {
    if (Overlap(tenant.certificate_names, evidence.certificate_names)) return &tenant;
  }
  return Unauthenticated("the certificate for ",
                         absl::CHexEscape(evidence.certificate_names[0].substr(0, kMaxQuotedBytes)),
                         " is no tenant's; add that name to a tenant, or send a token");
}

absl::StatusOr<const TenantOptions*> Authenticator::TenantOf(const UnixUser& user) const {
  for (const TenantOptions& tenant : tenants_) {
    if (std::ranges::count(tenant.users, user.uid) > 0) return &tenant;
  }
  // Root and the daemon's own user are let in, so that a service manager can drain the daemon
  // without a token.
  if (user.uid == 0 || user.uid == geteuid()) return &owner_;
  for (const TenantOptions& tenant : tenants_) {
    if (Overlap(tenant.groups, user.groups)) return &tenant;
  }
  return Unauthenticated("user ", user.uid, " is no tenant's; add it or one of its groups to a ",
                         "tenant, or set KVLOFT_TOKEN_FILE");
}

}  // namespace kvloft
