// The identity of a caller, and the checks of its rights.
#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"

namespace kvloft {

// Every caller belongs to this tenant if none is configured. Otherwise only root and the daemon's
// user fall back to it.
inline constexpr char kDefaultTenant[] = "default";

struct Caller {
  std::string tenant;
  // An admin may see the status and events of every tenant, and purge their chunks, but not read
  // them.
  bool admin = false;
  // A peer is another daemon, which may read the chunks of every tenant.
  bool peer = false;
  // A local caller is connected through a Unix socket.
  bool local = false;
};

// `action` completes the sentence "tenant X may not ..." in the error.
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
