#include "server/rpc/services/purge.h"

#include <string>
#include <utility>

#include "common/status.h"

namespace kvloft {
namespace {

NameTag TagOrAny(Cache& cache, const std::string& name) {
  return name.empty() ? 0 : cache.TagForPurge(name);
}

}  // namespace

absl::Status ServePurge(Cache& cache, const Caller& caller, const v1::PurgeRequest& request,
                        absl::AnyInvocable<bool()> give_up) {
  const std::string& name = request.namespace_name();
  if (request.all() != (name.empty() && request.tenant().empty())) {
    return InvalidArgument("a purge names a namespace, a tenant or both, or else sets all");
  }
  const bool confined = !caller.admin && !request.all() && request.tenant().empty();
  const std::string& tenant = confined ? caller.tenant : request.tenant();
  if (tenant != caller.tenant) {
    KVLOFT_RETURN_IF_ERROR(RequireAdmin(caller, "purge the chunks of other tenants"));
  }
  absl::Status status =
      cache.Purge({TagOrAny(cache, tenant), TagOrAny(cache, name)}, std::move(give_up),
                  absl::StrCat("tenant '", caller.tenant, "'"));
  if (caller.admin || !absl::IsAborted(status)) return status;
  // A tier's error has paths in it, which a tenant's status hides too.
  return absl::AbortedError(
      "the chunks are no longer served, but not yet erased everywhere; the daemon keeps trying, "
      "and an admin's purge names the tier");
}

}  // namespace kvloft
