// Who makes a call, and what it may do.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace kvloft {

// Of every caller where no tenants are configured, and otherwise of root and the daemon's user.
inline constexpr char kDefaultTenant[] = "default";

struct Caller {
  std::string tenant;
  // May see the status and the events of every tenant, and purge them. It gives no access to bytes.
  bool admin = false;
  // Is another daemon, which may read the chunks of every tenant.
  bool peer = false;
  // Is on a Unix socket.
  bool local = false;
};

// `action` completes "may not ...".
inline absl::Status RequireAdmin(const Caller& caller, absl::string_view action) {
  if (caller.admin) return absl::OkStatus();
  return absl::PermissionDeniedError(
      absl::StrCat("tenant '", caller.tenant, "' may not ", action,
                   "; call as a tenant that has admin=true, such as with --tenant "
                   "name=ops,user=root,admin=true on the daemon"));
}

inline absl::Status RequirePeer(const Caller& caller) {
  if (caller.peer) return absl::OkStatus();
  return absl::PermissionDeniedError(absl::StrCat(
      "tenant '", caller.tenant, "' is no peer; call as a tenant that has peer=true there"));
}

}  // namespace kvloft
