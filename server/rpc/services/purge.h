// What a Purge call means from the one who makes it.
#pragma once

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "kvloft/v1/kvloft.pb.h"
#include "server/access/caller.h"
#include "server/cache/cache.h"

namespace kvloft {

// Waits as Cache::Purge does. A caller that is no admin reaches only its own tenant's chunks.
absl::Status ServePurge(Cache& cache, const Caller& caller, const v1::PurgeRequest& request,
                        absl::AnyInvocable<bool()> give_up);

}  // namespace kvloft
